"""Muon: orthogonal updates of whole matrices, divided among the ranks."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor, nn

from pretrain.kernels import Kernels
from pretrain.optim import orthogonal
from pretrain.optim.adam import Adam
from pretrain.optim.state import OptimizerState, ParameterGroup, Update
from pretrain.parallel.buffers import FlatBuffers

_THINNEST = 8  # a matrix with fewer rows is a classifier, which is left to Adam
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


def owners(shapes: Sequence[Sequence[int]], ranks: int) -> list[int]:
    """The rank that makes each matrix orthogonal. Ranks get consecutive matrices, of about equal total cost."""
    costs = [orthogonal.newton_schulz_flops(*shape) for shape in shapes]
    return [(2 * end - cost) * ranks // (2 * sum(costs)) for cost, end in zip(costs, accumulate(costs), strict=True)]


@dataclass(frozen=True, kw_only=True)
class Muon(Adam):
    """Nesterov momentum, made orthogonal, for the parameters named in `matrices`; Adam for all others."""

    matrices: frozenset[str]  # usually `hidden_matrices(model)`
    momentum: float = 0.95
    update_size: float = 0.3  # the root mean square of an orthogonal update, in learning rates
    rational: bool = False  # on a CPU, a rational function takes the place of Newton-Schulz iteration

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.momentum < 1 and 0 < self.update_size < math.inf):
            raise ValueError("momentum must be in [0, 1), and update_size must be positive")

    def for_parameter(self, name: str, parameter: Tensor) -> Self:
        """As a parameter group's settings, those that are left to Adam have no `matrices`. In the others,
        `update_size` multiplies an orthogonal matrix, whose root mean square depends on its longer side."""
        settings = super().for_parameter(name, parameter)
        if name not in self.matrices:
            return dataclasses.replace(settings, matrices=frozenset())
        return dataclasses.replace(settings, update_size=settings.update_size * math.sqrt(max(parameter.shape)))

    def new_state(self, buffers: FlatBuffers) -> OptimizerState:
        if wrong := self.matrices - {name for name, each in buffers.parameters.items() if each.ndim == 2}:
            raise ValueError(f"Muon's matrices name no trainable matrix: {', '.join(sorted(wrong))}")
        state = super().new_state(buffers)
        state.scratch["share"] = _Share(self.matrices, buffers, state.kernels, self.rational and buffers.values.is_cpu)
        return state

    def step(self, state: OptimizerState, update: Update) -> None:
        """A matrix's gradient is replaced by its momentum, then by that made orthogonal, and last by zeros."""
        groups = [group for group in state.groups if group.pieces]
        for group in groups:
            advance = group.settings.advance_momentum if group.settings.matrices else group.settings.step_group
            advance(state, group, update)
        state.scratch["share"].orthogonalise()
        for group in filter(lambda group: group.settings.matrices, groups):
            group.settings.apply(state, group, update)

    def advance_momentum(self, state: OptimizerState, group: ParameterGroup, update: Update) -> None:
        gradients, momenta = group.of_flat(state.buffers.gradients), group.of_state(state.moments[0])
        if state.kernels is not None:
            for tensors in zip(gradients, momenta, strict=True):
                state.kernels.call("nesterov", *tensors, len(tensors[0]), self.gain(update), float(self.momentum))
            return
        torch._foreach_mul_(gradients, self.gain(update))
        torch._foreach_lerp_(momenta, gradients, 1 - self.momentum)
        torch._foreach_lerp_(gradients, momenta, self.momentum)

    def apply(self, state: OptimizerState, group: ParameterGroup, update: Update) -> None:
        weights, directions = group.of_flat(state.buffers.values), group.of_flat(state.buffers.gradients)
        keep, rate = 1 - update.learning_rate * self.weight_decay, update.learning_rate * self.update_size
        if state.kernels is not None:
            for tensors in zip(weights, directions, strict=True):
                state.kernels.call("descend", *tensors, len(tensors[0]), float(keep), float(rate))
            return
        torch._foreach_mul_(weights, keep)
        torch._foreach_add_(weights, directions, alpha=-rate)
        torch._foreach_zero_(directions)


class _Share:
    """This rank's matrices. Each has one owner, so ranks repeat no work, and all get the same result."""

    def __init__(self, matrices: frozenset[str], buffers: FlatBuffers, kernels: Kernels | None, rational: bool) -> None:
        self._buffers, self._rational = buffers, rational
        self._kernels = kernels if kernels is not None and kernels.own_products else None
        spans = {name: span for name, span in buffers.spans.items() if name in matrices}
        shapes = {name: buffers.parameters[name].shape for name in spans}
        ranks = owners(list(shapes.values()), buffers.group.size)
        own = [name for name, rank in zip(spans, ranks, strict=True) if rank == buffers.group.rank]

        # For the CPU kernels. The largest come first, so that threads end together.
        rows = sorted(((spans[name].start, *shapes[name]) for name in own), key=lambda row: -row[1] * row[2])
        self._table = torch.tensor(rows, dtype=torch.int64)
        self._stacks = _stacks([buffers.gradients[spans[name]].view(shapes[name]) for name in own])

        self._of_others = [buffers.gradients[span] for name, span in spans.items() if name not in own]
        self._summed: list[Tensor] = []  # the ranges that ranks exchange by an allreduce
        self._unreduced: list[Tensor] = []  # under ZeRO, what other ranks update of those
        self._buckets: list[Tensor] = []  # under ZeRO, those that are mostly matrices: half an allreduce does for them
        # GPUs of one job may differ in whether they have bf16.
        is_narrow = all(buffers.group.gather(orthogonal.newton_schulz_dtype(buffers.values.device) == torch.bfloat16))
        self._wire = torch.bfloat16 if is_narrow else torch.float32
        if spans and buffers.group.size > 1:
            self._plan_exchange(min(span.start for span in spans.values()), max(span.stop for span in spans.values()))

    def _plan_exchange(self, first: int, end: int) -> None:
        buffers, flat = self._buffers, self._buffers.gradients
        for bucket, part in zip(buffers.buckets, buffers.parts, strict=True):
            start, stop = max(first, bucket.start), min(end, bucket.stop)
            if buffers.sharded and 2 * (stop - start) > bucket.stop - bucket.start:
                self._buckets.append(flat[bucket])
            elif start < stop:
                self._summed.append(flat[start:stop])
                if buffers.sharded:
                    self._unreduced += flat[start : min(stop, part.start)], flat[max(start, part.stop) : stop]

    def orthogonalise(self) -> None:
        """Collective, and in place in the gradients' buffer, where this rank's other pieces are zero. Results reach
        the ranks that update those weights as a sum with zeros, which is exact, in the type that they were made in."""
        transport = self._buffers.transport
        if self._buffers.sharded:
            _zero(self._unreduced)
            for each in self._summed:
                transport.all_reduce(each)()
            for each in self._buckets:
                transport.all_gather(each)
        self._orthogonalise_own()
        _zero(self._of_others)
        for reduce, ranges in (transport.all_reduce, self._summed), (transport.reduce_scatter, self._buckets):
            for each in ranges:
                reduce(sent := each.to(self._wire))()
                each.copy_(sent)

    def _orthogonalise_own(self) -> None:
        matrices = self._buffers.gradients, self._table, len(self._table)
        if self._kernels is None:
            method = orthogonal.rational if self._rational else orthogonal.newton_schulz
            for stack in self._stacks:
                torch._foreach_copy_(stack, method(torch.stack(stack)).contiguous().unbind())
        elif self._rational:
            self._kernels.call("rational", *matrices, orthogonal.CONSTANT, *orthogonal.POLES[0], *orthogonal.POLES[1])
        else:
            self._kernels.call("newton_schulz", *matrices, *orthogonal.QUINTIC, orthogonal.ROUNDS)


def _zero(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)


def _stacks(matrices: list[Tensor]) -> list[list[Tensor]]:
    """For torch: the matrices in lists of one shape."""
    stacks: list[list[Tensor]] = []
    for matrix in matrices:
        stack = next((each for each in stacks[::-1] if each[0].shape == matrix.shape), None)
        if stack is None or len(stack) * matrix.numel() >= _STACK:
            stacks.append(stack := [])
        stack.append(matrix)
    return stacks
