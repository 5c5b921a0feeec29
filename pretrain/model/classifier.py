"""The encoder under a head for classes or a score, as in `transformers`' ...ForSequenceClassification."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.errors import UserError
from pretrain.model.bert import Bert
from pretrain.model.config import ModelConfig
from pretrain.model.encoder import Encoder
from pretrain.model.families import build_model
from pretrain.model.inputs import Inputs
from pretrain.model.modern_bert import ModernBert
from pretrain.model.ops import Ops
from pretrain.model.stock import copy_weights, open_stock, read_stock_values, stock_class, stock_name, write_folder

_TASK = "ForSequenceClassification"


class Classifier(nn.Module, ABC):
    """Takes `encoder` over, and drops what only pretraining needs. One label stands for a score."""

    out: nn.Linear
    pools_by_mean = False  # otherwise a sequence's first token stands for it

    def __init__(self, encoder: Encoder, labels: Sequence[str]) -> None:
        super().__init__()
        self.encoder, self.config, self.labels = encoder, encoder.config, list(labels)

    @abstractmethod
    def head(self, pooled: Tensor, ops: Ops) -> Tensor:
        """[sequences, width] -> [sequences, labels]"""

    @abstractmethod
    def stock_prefix(self, part: str) -> str:
        """Of a child other than the encoder."""

    def forward(self, inputs: Inputs, ops: Ops) -> Tensor:
        """[sequences, labels]"""
        if not self.pools_by_mean:
            return self.head(self.encoder(inputs, ops).index_select(0, inputs.first_rows), ops)
        hidden = self.encoder(dataclasses.replace(inputs, read=None), ops).float()
        return self.head(torch.segment_reduce(hidden, "mean", offsets=inputs.all_layout.offsets[0], unsafe=True), ops)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Summed over the sequences."""
        if len(self.labels) == 1:
            return F.mse_loss(logits[:, 0], targets.float(), reduction="sum")
        return F.cross_entropy(logits, targets, reduction="sum")

    def stock_name(self, name: str) -> str:
        part, rest = name.split(".", 1)
        return stock_name(rest, self.config) if part == "encoder" else self.stock_prefix(part) + rest

    def save(self, folder: Path) -> None:
        write_folder(
            folder,
            self.config,
            {self.stock_name(name): tensor.to("cpu", copy=True) for name, tensor in self.state_dict().items()},
            architectures=[stock_class(self.config, _TASK)],
            problem_type="regression" if len(self.labels) == 1 else "single_label_classification",
            id2label=dict(enumerate(self.labels)),
            label2id={label: number for number, label in enumerate(self.labels)},
        )

    def _new_linear(self, outputs: int, generator: torch.Generator) -> nn.Linear:
        layer = nn.Linear(self.config.hidden_size, outputs)
        nn.init.normal_(layer.weight, std=self.config.initializer_range, generator=generator)
        nn.init.zeros_(layer.bias)
        return layer


class _BertClassifier(Classifier):
    def __init__(self, encoder: Bert, labels: Sequence[str], generator: torch.Generator) -> None:
        super().__init__(encoder, labels)
        self._dropout = encoder.config.hidden_dropout_prob
        del encoder.cls
        if self.config.has_sentence_head:
            self.pooler = encoder.bert.pooler.dense
            del encoder.bert.pooler
        else:
            self.pooler = self._new_linear(self.config.hidden_size, generator)
        self.out = self._new_linear(len(labels), generator)

    def head(self, pooled: Tensor, ops: Ops) -> Tensor:
        rate = self._dropout * self.training
        if not self.config.has_sentence_head:
            pooled = ops.dropout(pooled, rate)
        return ops.linear(ops.dropout(ops.linear(pooled, self.pooler).tanh(), rate), self.out).float()

    def stock_prefix(self, part: str) -> str:
        if self.config.has_sentence_head:
            return {"pooler": "bert.pooler.dense.", "out": "classifier."}[part]
        return {"pooler": "classifier.dense.", "out": "classifier.out_proj."}[part]


class _ModernClassifier(Classifier):
    def __init__(self, encoder: ModernBert, labels: Sequence[str], generator: torch.Generator) -> None:
        super().__init__(encoder, labels)
        self._dropout = encoder.config.classifier_dropout
        self.pools_by_mean = encoder.config.classifier_pooling == "mean"
        del encoder.head.bias
        self.out = self._new_linear(len(labels), generator)

    def head(self, pooled: Tensor, ops: Ops) -> Tensor:
        features = ops.dropout(self.encoder.transform(pooled, ops), self._dropout * self.training)
        return ops.linear(features, self.out).float()

    def stock_prefix(self, part: str) -> str:
        return "classifier."


def new_classifier(encoder: Encoder, labels: Sequence[str], seed: int = 0) -> Classifier:
    generator = torch.Generator().manual_seed(seed)
    if isinstance(encoder, ModernBert):
        return _ModernClassifier(encoder, labels, generator)
    assert isinstance(encoder, Bert)
    return _BertClassifier(encoder, labels, generator)


def is_classifier(source: str) -> bool:
    return any(str(name).endswith(_TASK) for name in read_stock_values(source).get("architectures") or ())


def load_classifier(config: ModelConfig, source: str) -> Classifier:
    stock, absent = open_stock(stock_class(config, _TASK), source)
    model = new_classifier(build_model(config), [label for _, label in sorted(stock.config.id2label.items())])
    if missing := copy_weights(model, stock, absent, model.stock_name):
        raise UserError(f"{source} lacks {len(missing)} of a classifier's weights, such as {min(absent)}")
    return model
