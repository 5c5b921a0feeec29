"""Sampling from and distilling distributions over the whole vocabulary, a few targets at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pretrain.model import Encoder, Ops
from pretrain.model.ops.cpu import CpuOps
from pretrain.model.ops.reference import Loss, gradient_of, run

NOISE_BITS = 62  # that `sample` takes for a word
_HALF = NOISE_BITS // 2
_BLOCK = 128  # words
_MOST_LOGITS = 1 << 25  # that exist at once, in each of a few fp32 tensors

LogitsOf = Callable[[slice], Tensor]  # some of the targets -> [those, the tokenizer's words], without autograd


class Decoder:
    """A model's projection onto its words, without autograd. Dummy words with very low logits fill its last block,
    since tensor cores want aligned rows."""

    def __init__(self, weight: Tensor, bias: Tensor, ops: Ops) -> None:
        self._ops, spare = ops, -len(weight) % _BLOCK
        dtype = ops.dtype if weight.is_cuda or ops.replayable else torch.float32
        self.table, self._bias = weight.detach().to(dtype), bias.detach().to(dtype)
        if isinstance(ops, CpuOps):
            self.table = ops.products.operand(self.table)
        if spare:
            self.table, self._bias = F.pad(self.table, (0, 0, 0, spare)), F.pad(self._bias, (0, spare), value=-3e4)

    def __call__(self, features: Tensor) -> Tensor:
        return self._ops.word_logits(features.detach().to(self.table.dtype), self.table, self._bias)


class LossWithGradients(torch.autograd.Function):
    """Applies `compute(features, weight, bias)`, which works as `Ops.cross_entropy_and_gradients` does: it returns the
    loss and the gradients of `features` and `bias`, and adds that of `weight` in place."""

    @staticmethod
    def forward(ctx: Any, compute: Any, features: Tensor, weight: Tensor, bias: Tensor) -> Any:
        loss, *ctx.gradients = compute(features, weight, bias)
        return loss

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        (d_features, d_bias), ctx.gradients = ctx.gradients, None
        return None, d_features, None, d_bias


def parts(targets: int, words: int, ops: Ops) -> list[slice]:
    """Slices of the targets, of about equal size, each with few enough logits to hold at once."""
    count = -(-targets // max(1, min(ops.logit_rows, _MOST_LOGITS // words)))
    return [slice(each * targets // count, (each + 1) * targets // count) for each in range(count)]


def sample(logits: Tensor, noise: Tensor) -> Tensor:
    """A word for each row of a `Decoder`'s logits, which is a function of the row and its `NOISE_BITS` random bits.

    It draws a block of words and then a word in it, which needs neither a long running sum nor noise for every word.
    """
    blocks = logits.softmax(1).unflatten(1, (-1, _BLOCK))
    block = _pick(blocks.sum(2), noise >> _HALF)
    inside = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    return block * _BLOCK + _pick(inside, noise & (1 << _HALF) - 1)


def _pick(weights: Tensor, bits: Tensor) -> Tensor:
    """The running sum is of integers, because a GPU's of floats is not repeatable."""
    ends = (weights / weights.sum(1, keepdim=True) * 2.0**_HALF).long().cumsum(1)
    return (ends[:, :-1] <= bits[:, None] * ends[:, -1:] >> _HALF).sum(1)


def soft_word_loss(
    model: Encoder, hidden: Tensor, labels: Tensor, teacher: LogitsOf, share: float, ops: Ops, scale: float | Tensor
) -> tuple[Loss, Loss]:
    """The cross-entropy of the labels, and the KL divergence from the teacher. `hidden` is [targets, width].

    The backward pass starts from the first, and is that of (1 - `share`) * cross-entropy + `share` * divergence.
    """
    if model.config.on_fast_path:
        features = model.transform(hidden, ops)
        compute = partial(_soft_loss_and_gradients, labels=labels, teacher=teacher, share=share, ops=ops, scale=scale)
        both = run(LossWithGradients, compute, features, *model.decoder)
        root = both[0]
    else:

        def summed(features: Tensor, part: slice) -> Tensor:
            log_q, log_p = model.logits(features, ops).log_softmax(1), teacher(part).log_softmax(1)
            divergence = F.kl_div(log_q[:, : log_p.shape[1]], log_p, reduction="sum", log_target=True)
            return torch.stack([F.nll_loss(log_q, labels[part], reduction="sum"), divergence])

        *early, last = parts(len(labels), model.config.vocab_size, ops)
        again = [checkpoint(summed, hidden[part], part, use_reentrant=False) for part in early]
        both = torch.stack([*again, summed(hidden[last], last)]).sum(0)
        root = ((1 - share) * both[0] + share * both[1]) * scale
    both = both.detach()
    return Loss(both[0], root), Loss(both[1], both[1])


def _soft_loss_and_gradients(
    features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, teacher: LogitsOf, share: float, ops: Ops,
    scale: float | Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Both losses, [2], for `LossWithGradients`. Negative labels are ignored."""
    decoder, words = Decoder(weight, bias, ops), len(weight)
    losses, d_bias, d_features = bias.new_zeros(2), torch.zeros_like(bias), []
    for part in parts(len(labels), words, ops):
        x, right, real = features[part], labels[part].clamp(min=0), (labels[part] >= 0).float()
        log_q, log_p = decoder(x).log_softmax(1), teacher(part).log_softmax(1)
        p, known = log_p.exp(), slice(log_p.shape[1])
        terms = -log_q.gather(1, right[:, None])[:, 0], log_p.sub_(log_q[:, known]).mul_(p).sum(1)
        losses += (torch.stack(terms) * real).sum(1)
        d_logits = log_q.exp_()
        d_logits[:, known].sub_(p, alpha=share)
        places = torch.arange(len(x), device=x.device) * d_logits.shape[1] + right
        d_logits.view(-1).index_add_(0, places, real, alpha=share - 1)
        d_logits.mul_(real[:, None] * scale)
        d_bias += d_logits.sum(0)[:words]
        d_features.append(_through_decoder(d_logits, x, decoder.table, weight, ops))
    return losses, torch.cat(d_features).to(features.dtype), d_bias


def _through_decoder(d_logits: Tensor, x: Tensor, table: Tensor, weight: Tensor, ops: Ops) -> Tensor:
    """Adds the gradient of `weight`, of which `table` is the aligned copy, and returns that of `x`."""
    d_logits, x, words = d_logits.to(table.dtype), x.to(table.dtype), len(weight)
    if isinstance(ops, CpuOps):
        if weight.requires_grad:
            ops.matmul(d_logits[:, :words].contiguous().t(), x, add_to=gradient_of(weight))
        return ops.matmul(d_logits, table)
    if weight.requires_grad and ops.replayable:
        gradient = gradient_of(weight)
        torch.addmm(gradient, d_logits[:, :words].t(), x, out_dtype=torch.float32, out=gradient)
    elif weight.requires_grad:
        gradient_of(weight).add_((d_logits.t() @ x)[:words])
    return d_logits @ table
