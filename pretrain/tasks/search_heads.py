"""What search and reranking put around the encoder."""

import copy
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from pretrain.model.classifier import Classifier
from pretrain.model.families.table import new_classifier
from pretrain.model.io.huggingface import RAW_SCORES, save_stock
from pretrain.model.io.sentence_transformers import with_case, with_length
from pretrain.model.networks import Embedder
from pretrain.model.pooling import write_pooling
from pretrain.parallel import Group
from pretrain.tasks.encoding import EncodedTexts
from pretrain.tasks.heads import Head
from pretrain.tasks.onnx_network import OnnxNetwork
from pretrain.tasks.runner import Runner
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.start import Start
from pretrain.tasks.text_setup import TextSetup
from pretrain.ticker import Ticker


class SearchHead(Head):
    """A cross-encoder keeps its own head. Any other model pools its outputs into a vector."""

    labels = ()

    def start(self, location: str, settings: TaskSettings, group: Group) -> Start:
        return Start(location, settings, group, ranks_by="vectors")

    def encode_queries(self, texts: Sequence[str], setup: TextSetup) -> EncodedTexts:
        own = setup.pooling
        return self.encode([[own.query_prompt + text] for text in texts], setup.with_length(own.query_length))

    def encode_passages(self, texts: Sequence[str], setup: TextSetup) -> EncodedTexts:
        own = setup.pooling
        return self.encode([[own.passage_prompt + text] for text in texts], setup.with_length(own.passage_length))

    def new_model(self, start: Start, seed: int) -> Embedder | Classifier:
        if not start.is_cross_encoder:
            return Embedder(start.encoder(seed), start.pooling)
        if start.cross_encoder:
            return copy.deepcopy(start.cross_encoder)
        model = new_classifier(start.encoder(seed), ["LABEL_0"], seed + 1)
        model.head_entries = dict(RAW_SCORES)
        return model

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


class RerankHead(SearchHead):
    """Any model becomes a cross-encoder."""

    def start(self, location: str, settings: TaskSettings, group: Group) -> Start:
        return Start(location, settings, group, ranks_by="pairs")


def embed(run: Runner, texts: EncodedTexts, ticker: Ticker | None = None) -> Tensor:
    """Collective. [texts, width]"""
    assert isinstance(run.model, Embedder | OnnxNetwork)
    return run.outputs(texts, run.model.width, lambda each: each, ticker)
