"""What search puts around the encoder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from pretrain.model.classifier import Classifier
from pretrain.model.io.huggingface import save_stock
from pretrain.model.io.sentence_transformers import with_case, with_length
from pretrain.parallel import Group
from pretrain.tasks.encoding import EncodedTexts
from pretrain.tasks.heads import Head
from pretrain.tasks.networks import Embedder
from pretrain.tasks.onnx_network import OnnxNetwork
from pretrain.tasks.pooling import write_pooling
from pretrain.tasks.runner import Runner
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.start import Start
from pretrain.tasks.text_setup import TextSetup
from pretrain.ticker import Ticker


class SearchHead(Head):
    """A cross-encoder keeps its own head. Any other model pools its outputs into a vector."""

    labels = ()

    def start(self, location: str, settings: TaskSettings, group: Group) -> Start:
        return Start(location, settings, group, embeds_texts=True)

    def encode_both(self, queries: Sequence[str], passages: Sequence[str], setup: TextSetup) -> EncodedTexts:
        """The queries and then the passages, each with the prompt and the length of its kind."""
        own = setup.pooling
        first = self.encode([[own.query_prompt + text] for text in queries], setup.with_length(own.query_length))
        last = self.encode([[own.passage_prompt + text] for text in passages], setup.with_length(own.passage_length))
        return replace(
            first,
            ids=np.concatenate([first.ids, last.ids]),
            types=np.concatenate([first.types, last.types]),
            offsets=np.concatenate([first.offsets, first.offsets[-1] + last.offsets[1:]]),
            outputs=first.outputs + last.outputs,
            truncated=first.truncated + last.truncated,
        )

    def new_model(self, start: Start, seed: int) -> Embedder | Classifier:
        return start.cross_encoder or Embedder(start.encoder(seed), start.pooling)

    def predict(self, run: Runner, texts: EncodedTexts) -> Tensor:
        """[texts, width]: an embedder's vectors."""
        assert isinstance(run.model, Embedder | OnnxNetwork)
        ticker = Ticker("micro-batch", len(run.split(texts, np.arange(0, len(texts), run.group.size))))

        def counted(vectors: Tensor) -> Tensor:
            ticker.tick()
            return vectors

        return run.outputs(texts, run.model.width, counted)

    def write_model(self, model: Embedder | Classifier, setup: TextSetup, folder: Path) -> None:
        config = setup.config
        if isinstance(model, Embedder):
            model.write(folder)
            kept = with_case(config.sentence_files, setup.tokenizer.lowers_case)
            write_pooling(folder, setup.pooling, config.hidden_size, setup.max_length, kept)
            return
        if files := model.config.sentence_files:
            model.config = model.config.model_copy(update={"sentence_files": with_length(files, setup.max_length)})
        save_stock(model, folder)
