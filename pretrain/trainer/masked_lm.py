"""The torch engine for masked words and sentence pairs."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.data.batch import Batch
from pretrain.model import Encoder, Inputs, Ops, choose_ops
from pretrain.parallel import Group
from pretrain.trainer.engine import Engine
from pretrain.trainer.precision import DTYPES, Precision, backward_context, forward_context


@dataclass(frozen=True)
class Weighted:
    """A micro-batch whose loss is mlm_sum * mlm_weight + nsp_sum * nsp_weight."""

    batch: Batch
    mlm_weight: float
    nsp_weight: float

    def factors(self, scale: float) -> tuple[float, ...]:
        """The two weights, and the same under a loss scale."""
        return self.mlm_weight, self.nsp_weight, scale * self.mlm_weight, scale * self.nsp_weight


def weigh(batches: list[Batch], group: Group) -> list[Weighted | None]:
    """Divide by the counts of the whole step, so that ranks and accumulation only split the work."""
    targets, pairs = group.sum([sum(len(b.mlm_labels) for b in batches), sum(len(b.nsp_labels) for b in batches)])
    return [Weighted(batch, 1 / max(1, targets), 1 / max(1, pairs)) if batch.tokens else None for batch in batches]


class MaskedLMEngine(Engine):
    parts = 2

    def __init__(self, model: Encoder, precision: Precision, ops: Ops | None = None) -> None:
        self.model = model
        self.device = model.decoder[0].device
        self.ops = ops or choose_ops(model.config, self.device, DTYPES[precision])
        self._precision: Precision = "fp32" if self.ops.rounds_itself else precision

    def forward_context(self) -> AbstractContextManager[Any]:
        return forward_context(self._precision, self.device)

    def backward(self, batch: Weighted, scale: float) -> Tensor:
        return self.passes(Inputs.of(batch.batch, self.device), batch.factors(scale))

    def passes(self, inputs: Inputs, factors: tuple[float, ...] | Tensor) -> Tensor:
        """Forward and backward, with `Weighted.factors`."""
        model, ops, (mlm_weight, nsp_weight, mlm_scale, nsp_scale) = self.model, self.ops, factors
        losses = torch.zeros(2, device=self.device)
        roots: list[tuple[Tensor, Tensor | None]] = []  # where the backward pass starts, and with which gradient
        with self.forward_context():
            hidden = model(inputs, ops)
            if len(inputs.mlm_labels):
                features, (weight, bias) = model.word_features(hidden, inputs, ops), model.decoder
                with torch.no_grad():
                    loss, d_features, d_bias = ops.word_loss(features, weight, bias, inputs.mlm_labels, mlm_scale)
                losses[0] = loss * mlm_weight
                roots += [(features, d_features), (bias, d_bias)]
            if len(inputs.nsp_labels):
                logits = model.sentence_logits(hidden, inputs, ops)
                loss = F.cross_entropy(logits, inputs.nsp_labels, reduction="sum")
                losses[1] = loss.detach() * nsp_weight
                roots.append((loss * nsp_scale, None))
        if roots:
            with backward_context(self._precision, self.device):
                torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])
        return losses
