"""Masked words against a sample of the vocabulary, which costs a small model far less than all of it.

The candidates are the micro-batch's own labels and some drawn words. A drawn word's term of the softmax is divided by
its chance of being drawn, so that the sum is unbiased, also on text with other frequencies than those counted.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data import Batch
from pretrain.model import Encoder, Inputs, Ops
from pretrain.model.flops import necessary_flops
from pretrain.model.init.weight_init import unigram_log_probabilities
from pretrain.model.ops.reference import Loss, gradient_of, run
from pretrain.objectives.mlm import MaskedLM
from pretrain.objectives.vocabulary import LossWithGradients
from pretrain.trainer.precision import Precision

_POWER = 0.6  # of the frequencies. The labels already cover the common words, so the draw favours the others


class Candidates:
    def __init__(self, token_counts: NDArray[np.int64], words: int, drawn: int) -> None:
        """On average it draws `drawn` of the `words`, each at most once."""
        self.drawn = min(drawn, words)
        self._frequencies = torch.from_numpy(unigram_log_probabilities(token_counts, words)).exp()
        weights = self._frequencies**_POWER
        # If the n most frequent words are certain, the others share the remaining draws. The best n has the top factor.
        tails = weights.sort().values.cumsum(0).flip(0)[: self.drawn]
        factor = ((self.drawn - torch.arange(self.drawn)) / tails).max()
        self._draw_chances = (factor * weights).clamp(max=1)

    def draw(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Ascending words, and the log of each one's chance of being among them."""
        chances = self._draw_chances.index_fill(0, labels, 1)
        words = (torch.rand_like(chances) < chances).nonzero()[:, 0]
        return words, chances[words].log().float()

    def expected(self, targets: int) -> int:
        return round(float((1 - (1 - self._draw_chances) * (1 - self._frequencies) ** targets).sum()))


class SampledMaskedLM(MaskedLM):
    """The draw comes from the generator that the trainer seeds for dropout. Evaluation is over all words."""

    def __init__(self, model: Encoder, ops: Ops, precision: Precision, pairs: bool, candidates: Candidates) -> None:
        super().__init__(model, ops, precision, pairs)
        self._candidates = candidates

    def word_loss(self, hidden: Tensor, inputs: Inputs, scale: float | Tensor) -> Loss:
        words, log_chances = self._candidates.draw(inputs.labels)
        features = self.model.word_features(hidden, inputs, self.ops)
        labels = torch.searchsorted(words, inputs.labels)

        def compute(features: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            rows = weight[words].requires_grad_(weight.requires_grad)
            offsets = bias[words] - log_chances
            loss, d_features, d_offsets = self.ops.cross_entropy_and_gradients(features, rows, offsets, labels, scale)
            if weight.requires_grad:
                gradient_of(weight).index_add_(0, words, gradient_of(rows))
            return loss, d_features, torch.zeros_like(bias).index_copy_(0, words, d_offsets)

        total = run(LossWithGradients, compute, features, *self.model.decoder)
        return Loss(total.detach(), total)

    def describe(self) -> str:
        return f"a softmax over the targets' words and {self._candidates.drawn:,} drawn ones"

    def flops(self, batch: Batch) -> float:
        words = self._candidates.expected(len(batch.labels))
        return necessary_flops(self.model.config.model_copy(update={"vocab_size": words}), batch)
