"""Muon's update of whole matrices, shared out over the ranks."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from pretrain.optim.optimizers import Muon
from pretrain.parallel.buffers import FlatBuffers

_QUINTIC = (3.4445, -4.775, 2.0315)  # Keller Jordan's: five rounds bring singular values above 0.003 into [0.7, 1.2]
_ROUNDS = 5
_THINNEST = 8  # a matrix with fewer rows is a classifier, whose few classes are better left to Adam
_STACK = 32 << 20  # the most elements that are made orthogonal at once


def hidden_matrices(model: nn.Module) -> frozenset[str]:
    """The names of the linear layers' trainable weights, but for classifiers and any that is also an embedding."""
    linear = {id(module.weight) for module in model.modules() if isinstance(module, nn.Linear)}
    linear -= {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return frozenset(
        name
        for name, weight in model.named_parameters()
        if id(weight) in linear and weight.requires_grad and min(weight.shape) >= _THINNEST
    )


def orthogonalise(matrices: Tensor) -> Tensor:
    """[count, rows, columns], with the same singular vectors and singular values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if x.is_cuda and torch.cuda.get_device_capability(x.device) >= (8, 0):
        x = x.bfloat16()
    a, b, c = _QUINTIC
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


@dataclass
class _Stack:
    """Matrices of one shape and with the same settings, as views of the flat buffers."""

    settings: Muon
    shape: torch.Size
    gradients: list[Tensor] = field(default_factory=list)  # the pieces whose momentum this rank keeps
    momenta: list[Tensor] = field(default_factory=list)
    directions: list[Tensor] = field(default_factory=list)  # the whole matrices that this rank updates
    weights: list[Tensor] = field(default_factory=list)


class MatrixUpdater:
    """A rank updates only the matrices that reach into its parts of the buckets, and fetches the other parts.

    So ranks share the work, and cannot drift apart by rounding differently.
    """

    def __init__(self, optimizer: Muon, buffers: FlatBuffers, momentum: Tensor) -> None:
        matrices = {name: each for name, each in buffers.parameters.items() if each.ndim == 2}
        if wrong := optimizer.matrices - matrices.keys():
            raise ValueError(f"Muon's matrices name no trainable matrix: {', '.join(sorted(wrong))}")
        self._buffers = buffers
        self._stacks: list[_Stack] = []
        for name in filter(optimizer.matrices.__contains__, matrices):
            settings, shape, span = (
                optimizer.for_parameter(name, matrices[name]),
                matrices[name].shape,
                buffers.spans[name],
            )
            stack = next(
                (each for each in self._stacks[::-1] if (each.settings, each.shape) == (settings, shape)), None
            )
            if stack is None or len(stack.weights) * shape.numel() >= _STACK:
                self._stacks.append(stack := _Stack(settings, shape))
            stack.gradients += [buffers.gradients[piece.span] for piece in buffers.pieces if piece.name == name]
            stack.momenta += [momentum[piece.state] for piece in buffers.pieces if piece.name == name]
            if any(part.start < span.stop and span.start < part.stop for part in buffers.parts):
                stack.directions.append(buffers.gradients[span].view(shape))
                stack.weights.append(buffers.values[span].view(shape))

    def apply(self, learning_rate: float, divisor: float, norm: float) -> None:
        """Collective. Leaves the gradients overwritten; sharded weights are still to be shared."""
        buffers = self._buffers
        for stack in self._stacks:
            if stack.gradients:
                torch._foreach_mul_(stack.gradients, stack.settings.gain(divisor, norm))
                torch._foreach_lerp_(stack.momenta, stack.gradients, 1 - stack.settings.momentum)
                torch._foreach_lerp_(stack.gradients, stack.momenta, stack.settings.momentum)
        for bucket in buffers.buckets if buffers.sharded else ():
            buffers.transport.all_gather(buffers.gradients[bucket])
        for stack in self._stacks:
            if stack.weights:
                updates = orthogonalise(torch.stack(stack.directions)).contiguous().float().unbind()
                size = stack.settings.update_size * math.sqrt(max(stack.shape))
                torch._foreach_mul_(stack.weights, 1 - learning_rate * stack.settings.weight_decay)
                torch._foreach_add_(stack.weights, updates, alpha=-learning_rate * size)
        for bucket in () if buffers.sharded else buffers.buckets:
            buffers.transport.all_gather(buffers.values[bucket])
