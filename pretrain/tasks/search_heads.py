"""What search puts around the encoder."""

from pathlib import Path

from torch import Tensor

from pretrain.model.io.huggingface import write_folder
from pretrain.tasks.encoding import EncodedTexts
from pretrain.tasks.heads import Head
from pretrain.tasks.networks import Embedder
from pretrain.tasks.pooling import write_pooling
from pretrain.tasks.runner import Runner
from pretrain.tasks.start import Start


class VectorHead(Head):
    embeds_texts = True

    def new_model(self, start: Start, seed: int) -> Embedder:
        return Embedder(start.encoder(seed), start.pooling.mode)

    def predict(self, run: Runner, texts: EncodedTexts) -> Tensor:
        """[texts, width]: vectors of length 1."""
        assert isinstance(run.model, Embedder)
        return run.outputs(texts, run.model.width, lambda each: each)

    def _write_model(self, model: Embedder, start: Start, folder: Path) -> None:
        write_folder(folder, start.config, model.stock_weights(), architectures=[start.config.stock_class("Model")])
        write_pooling(folder, start.pooling, model.width, start.max_length)
