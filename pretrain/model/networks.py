"""The modules that score tokens and embed texts. They need only the `Encoder` interface, so they serve every family."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.errors import UserError
from pretrain.model.config import ModelConfig
from pretrain.model.encoder import WORD_HEAD, Encoder
from pretrain.model.inputs import Inputs
from pretrain.model.io.huggingface import open_stock, stock_head_names, write_folder
from pretrain.model.io.sentence_transformers import dense_weights
from pretrain.model.ops.reference import Ops
from pretrain.model.pooling import Pooling

TAGGING, ANSWERING = "ForTokenClassification", "ForQuestionAnswering"  # the ends of the stock classes' names

_DROPOUTS = ("classifier_dropout", "hidden_dropout_prob", "dropout")  # the first that a config has is its head's
_THROUGH_THE_WORD_HEAD = ("modernbert",)  # their stock classes keep its transform
_ATTEND_TO_THE_QUESTION = ("longformer",)  # their stock classes call the encoder in another way


class _OnEncoder(nn.Module):
    """The pretraining heads, but for those that are `kept`, are neither trained nor saved."""

    def __init__(self, encoder: Encoder, kept: str | None) -> None:
        super().__init__()
        self.encoder, self.config = encoder, encoder.config
        dropped = tuple(prefix for prefix, head in encoder.heads.items() if head != kept)
        self._unused = {
            name
            for name, parameter in encoder.named_parameters()
            if name.startswith(dropped) or parameter is encoder.decoder[1]
        }
        for name in self._unused:
            encoder.get_parameter(name).requires_grad_(False)

    def stock_weights(self) -> dict[str, Tensor]:
        weights = self.encoder.state_dict()
        return {self.config.stock_name(name): weights[name] for name in weights if name not in self._unused}


class Tagger(_OnEncoder):
    """As the stock class for `task`, at the targets alone."""

    def __init__(self, encoder: Encoder, outputs: int, seed: int, task: str = TAGGING) -> None:
        config = encoder.config
        transforms = config.model_type in _THROUGH_THE_WORD_HEAD
        super().__init__(encoder, WORD_HEAD if transforms else None)
        self.task, self._transforms, self._out_name = task, transforms, _output_layer(config, task)
        names = _DROPOUTS if task == TAGGING or transforms else ("qa_dropout",)
        self._dropout = next((rate for name in names if (rate := getattr(config, name, None)) is not None), 0.0)
        self.out = nn.utils.skip_init(nn.Linear, config.hidden_size, outputs)
        nn.init.normal_(self.out.weight, std=config.initializer_range, generator=torch.Generator().manual_seed(seed))
        nn.init.zeros_(self.out.bias)

    def forward(self, inputs: Inputs, ops: Ops) -> Tensor:
        """[targets, outputs]"""
        return self.head(self.encoder(inputs, ops).index_select(0, inputs.target_rows), ops)

    def head(self, hidden: Tensor, ops: Ops) -> Tensor:
        if self._transforms:
            hidden = self.encoder.transform(hidden, ops)
        return ops.linear(ops.dropout(hidden, self._dropout * self.training), self.out).float()

    def stock_weights(self) -> dict[str, Tensor]:
        return {**super().stock_weights(), **self.out.state_dict(prefix=f"{self._out_name}.")}

    def write(self, folder: Path, **entries: Any) -> None:
        kind = self.config.stock_class(self.task)
        write_folder(folder, self.config, self.stock_weights(), architectures=[kind], **entries)

    def load(self, source: str) -> None:
        """Copy in the weights of such a stock model."""
        stock, absent, _ = open_stock(self.config.stock_class(self.task), source)
        theirs, ours = stock.state_dict(), self.stock_weights()
        if missing := [name for name in ours if name in absent or name not in theirs]:
            raise UserError(f"{source} lacks {len(missing)} of its model's weights, such as {missing[0]}")
        for name, tensor in ours.items():
            tensor.copy_(theirs[name])


def _output_layer(config: ModelConfig, task: str) -> str:
    """Its name in the stock class, whose head must be that one layer."""
    if config.on_fast_path:
        return "classifier" if task == TAGGING or config.model_type in _THROUGH_THE_WORD_HEAD else "qa_outputs"
    layers = {name.rpartition(".")[0] for name in stock_head_names(config, task)}
    if len(layers) > 1 or (task == ANSWERING and config.model_type in _ATTEND_TO_THE_QUESTION):
        raise UserError(f"{config.stock_class(task)} is more than one layer on its encoder, which is not supported")
    return layers.pop()


class Embedder(_OnEncoder):
    """A text's vector, as sentence-transformers' `encode` gives it."""

    def __init__(self, encoder: Encoder, pooling: Pooling) -> None:
        super().__init__(encoder, None)
        self.pooling = pooling
        self.dense = nn.ModuleList(nn.Linear(inputs, outputs, bias) for inputs, outputs, bias, _ in pooling.dense)
        whole = pooling.dense[-1][1] if pooling.dense else encoder.config.hidden_size
        self.width = min(whole, pooling.width or whole)
        # The pooler is saved as it came, since AutoModel would warn of its absence.
        self._unused = {name for name in self._unused if ".pooler." not in name}

    def forward(self, inputs: Inputs, ops: Ops) -> Tensor:
        """[sequences, width]"""
        if self.pooling.mode == "cls":
            return self.head(self.encoder(inputs, ops).index_select(0, inputs.first_rows).float())
        hidden = self.encoder(dataclasses.replace(inputs, read=None), ops).float()
        return self.head(
            torch.segment_reduce(hidden, self.pooling.mode, offsets=inputs.all_layout.offsets[0], unsafe=True)
        )

    def head(self, pooled: Tensor) -> Tensor:
        """As in the stock library, vectors are normalized and then cut."""
        for layer, (*_, activation) in zip(self.dense, self.pooling.dense, strict=True):
            pooled = getattr(nn, activation)()(layer(pooled)).float()
        return (F.normalize(pooled) if self.pooling.normalizes else pooled)[:, : self.width]

    def load_dense(self, location: str) -> None:
        """On rank 0, whose configuration has the files."""
        try:
            for layer, weights in zip(self.dense, dense_weights(self.config.sentence_files, location), strict=False):
                layer.load_state_dict(weights)
        except RuntimeError:
            raise UserError(f"{location} has a Dense module whose weights do not fit its config.json") from None

    def write(self, folder: Path) -> None:
        """The encoder alone."""
        write_folder(folder, self.config, self.stock_weights(), architectures=[self.config.stock_class("Model")])
