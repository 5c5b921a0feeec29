"""The encoder under a head for classes or a score, as in `transformers`' ...ForSequenceClassification."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from pretrain.model.encoder import Encoder
from pretrain.model.inputs import Inputs
from pretrain.model.ops.reference import Ops


class Classifier(nn.Module, ABC):
    """Takes `encoder` over, and drops what only pretraining needs. With one label it predicts a score."""

    out: nn.Linear
    stock_prefixes: Mapping[str, str]  # of the weights of each child other than the encoder
    pools_by_mean = False  # otherwise it takes each sequence's first token

    def __init__(self, encoder: Encoder, labels: Sequence[str]) -> None:
        super().__init__()
        self.encoder, self.config, self.labels = encoder, encoder.config, list(labels)
        self.problem_type = "regression" if len(labels) == 1 else "single_label_classification"
        self.head_entries: dict[str, object] = {}  # of config.json, which hold only for the head that was loaded

    @abstractmethod
    def head(self, pooled: Tensor, ops: Ops) -> Tensor:
        """[sequences, width] -> [sequences, labels]"""

    def forward(self, inputs: Inputs, ops: Ops) -> Tensor:
        """[sequences, labels]"""
        if not self.pools_by_mean:
            return self.head(self.encoder(inputs, ops).index_select(0, inputs.first_rows), ops)
        hidden = self.encoder(dataclasses.replace(inputs, read=None), ops).float()
        return self.head(torch.segment_reduce(hidden, "mean", offsets=inputs.all_layout.offsets[0], unsafe=True), ops)

    def stock_name(self, name: str) -> str:
        part, rest = name.split(".", 1)
        return self.config.stock_name(rest) if part == "encoder" else self.stock_prefixes[part] + rest

    def _new_linear(self, outputs: int, generator: torch.Generator) -> nn.Linear:
        layer = nn.Linear(self.config.hidden_size, outputs)
        nn.init.normal_(layer.weight, std=self.config.initializer_range, generator=generator)
        nn.init.zeros_(layer.bias)
        return layer
