"""Masked language modelling and, given sentence pairs, next-sentence prediction."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.data import Batch
from pretrain.errors import UserError
from pretrain.model import Inputs
from pretrain.model.families.bert.model import Bert
from pretrain.model.ops.reference import Loss
from pretrain.objectives.mlm_onnx import PaddedMaskedLM
from pretrain.objectives.objective import Objective, Traceable


class MaskedLM(Objective):
    loss_names: ClassVar[tuple[str, ...]] = ("mlm_loss", "nsp_loss")
    takes_pairs = True

    def counts(self, batch: Batch) -> Sequence[int]:
        return len(batch.labels), len(batch.pair_labels)

    def losses(self, inputs: Inputs, scales: Sequence[float] | Tensor) -> Sequence[Loss | None]:
        hidden = self.model(inputs, self.ops)
        words = self.word_loss(hidden, inputs, scales[0]) if len(inputs.labels) else None
        return words, self.pair_loss(hidden, inputs, scales[1])

    def word_loss(self, hidden: Tensor, inputs: Inputs, scale: float | Tensor) -> Loss:
        return self.model.word_loss(hidden, inputs, self.ops, scale)

    def pair_loss(self, hidden: Tensor, inputs: Inputs, scale: float | Tensor) -> Loss | None:
        if not len(inputs.pair_labels):
            return None
        logits = self.model.sentence_logits(hidden, inputs, self.ops)
        return Loss.of(F.cross_entropy(logits, inputs.pair_labels, reduction="sum"), scale)

    def evaluation_sums(self, inputs: Inputs) -> dict[str, tuple[float, int]]:
        model, ops, hidden = self.model, self.ops, self.model(inputs, self.ops)
        sums, done = torch.zeros(3, dtype=torch.float64, device=self.device), 0
        for logits in model.word_logits(hidden, inputs, ops) if len(inputs.labels) else ():
            labels = inputs.labels[done : (done := done + len(logits))]
            sums[0] += F.cross_entropy(logits, labels, reduction="none").sum(dtype=torch.float64)
            sums[1] += (logits.argmax(1) == labels).sum()
        if pairs := len(inputs.pair_labels):
            sums[2] += (model.sentence_logits(hidden, inputs, ops).argmax(1) == inputs.pair_labels).sum()
        loss, right, right_pairs = sums.tolist()
        scores = {"mlm_loss": (loss, done), "mlm_accuracy": (right, done)}
        return scores | ({"nsp_accuracy": (right_pairs, pairs)} if pairs else {})

    def charts(self) -> dict[str, str]:
        return {"mlm_accuracy": "Held-out accuracy"} | (
            {"nsp_accuracy": "Next-sentence accuracy"} if self.pairs else {}
        )

    def traceable(self) -> Traceable:
        if not isinstance(self.model, Bert):
            raise UserError(
                f"--engine onnxruntime cannot train a {self.model.config.model_type} model: use --engine torch"
            )
        return PaddedMaskedLM(self.model)


OBJECTIVE = MaskedLM
