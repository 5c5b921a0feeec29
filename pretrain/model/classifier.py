"""The encoder under a head for classes or a score, as in `transformers`' ...ForSequenceClassification."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.errors import UserError
from pretrain.model.bert import Bert
from pretrain.model.config import ModelConfig
from pretrain.model.inputs import Inputs
from pretrain.model.ops import Ops
from pretrain.model.stock import copy_weights, open_stock, read_stock_values, stock_name, write_folder

_FAMILIES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_SUFFIX = "ForSequenceClassification"


class Classifier(nn.Module):
    """Takes `encoder` over, and drops its pretraining heads. One label stands for a score."""

    def __init__(self, encoder: Bert, labels: Sequence[str], seed: int = 0) -> None:
        super().__init__()
        self.config, self.labels = encoder.config, list(labels)
        width, generator = self.config.hidden_size, torch.Generator().manual_seed(seed)

        def new_linear(outputs: int) -> nn.Linear:
            layer = nn.Linear(width, outputs)
            nn.init.normal_(layer.weight, std=self.config.initializer_range, generator=generator)
            nn.init.zeros_(layer.bias)
            return layer

        del encoder.cls
        self.encoder = encoder
        if self.config.has_sentence_head:
            self.pooler = encoder.bert.pooler.dense
            del encoder.bert.pooler
        else:
            self.pooler = new_linear(width)
        self.out = new_linear(len(labels))

    def forward(self, inputs: Inputs, ops: Ops) -> Tensor:
        """[sequences, labels]"""
        return self.head(self.encoder(inputs, ops).index_select(0, inputs.first_rows), ops)

    def head(self, first: Tensor, ops: Ops) -> Tensor:
        """`first` is the encoder's output at each sequence's first token."""
        rate = self.config.hidden_dropout_prob * self.training
        if not self.config.has_sentence_head:
            first = ops.dropout(first, rate)
        return ops.linear(ops.dropout(ops.linear(first, self.pooler).tanh(), rate), self.out).float()

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Summed over the sequences."""
        if len(self.labels) == 1:
            return F.mse_loss(logits[:, 0], targets.float(), reduction="sum")
        return F.cross_entropy(logits, targets, reduction="sum")

    def stock_name(self, name: str) -> str:
        part, rest = name.split(".", 1)
        if part == "encoder":
            return stock_name(rest, self.config)
        if self.config.has_sentence_head:
            return {"pooler": "bert.pooler.dense.", "out": "classifier."}[part] + rest
        return {"pooler": "classifier.dense.", "out": "classifier.out_proj."}[part] + rest

    def save(self, folder: Path) -> None:
        write_folder(
            folder,
            self.config,
            {self.stock_name(name): tensor.to("cpu", copy=True) for name, tensor in self.state_dict().items()},
            architectures=[_FAMILIES[self.config.model_type] + _SUFFIX],
            problem_type="regression" if len(self.labels) == 1 else "single_label_classification",
            id2label=dict(enumerate(self.labels)),
            label2id={label: number for number, label in enumerate(self.labels)},
        )


def is_classifier(source: str) -> bool:
    return any(str(name).endswith(_SUFFIX) for name in read_stock_values(source).get("architectures") or ())


def load_classifier(config: ModelConfig, source: str) -> Classifier:
    stock, absent = open_stock(_FAMILIES[config.model_type] + _SUFFIX, source)
    model = Classifier(Bert(config), [label for _, label in sorted(stock.config.id2label.items())])
    if missing := copy_weights(model, stock, absent, model.stock_name):
        raise UserError(f"{source} lacks {len(missing)} of a classifier's weights, such as {min(absent)}")
    return model
