"""LAMB and StableAdamW, which give each tensor a rate of its own. Sharding does not change that rate."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pretrain.optim.adam import Adaptive
from pretrain.optim.state import OptimizerState, ParameterGroup, Update, squared_norms
from pretrain.parallel.buffers import FlatBuffers


@dataclass(frozen=True, kw_only=True)
class _RateForEachTensor(Adaptive, ABC):
    """Adam's direction, with weight decay, at a rate computed for each tensor from two sums over all of it."""

    def new_state(self, buffers: FlatBuffers) -> OptimizerState:
        state = super().new_state(buffers)
        state.scratch["direction"] = torch.zeros_like(state.moments[0])
        return state

    def step(self, state: OptimizerState, update: Update) -> None:
        buffers, direction = state.buffers, state.scratch["direction"]
        rows = {name: number for number, name in enumerate(buffers.parameters)}
        sums = direction.new_zeros(len(rows), 2, dtype=torch.float64)
        for group in filter(lambda group: group.pieces, state.groups):
            for owner, pair in zip(group.pieces, group.settings.direction_sums(state, group, update), strict=True):
                sums[rows[owner.name]].add_(pair)
        if buffers.sharded:
            buffers.transport.all_reduce(sums.view(-1))()
        for group in state.groups:
            ratios = (group.settings.ratios(sums) * group.settings.rate_factor).float()
            for each in group.pieces:
                ratio = ratios[rows[each.name]]
                buffers.values[each.span].addcmul_(direction[each.state], ratio, value=-update.learning_rate)

    def _write_direction(self, state: OptimizerState, group: ParameterGroup, update: Update) -> list[Tensor]:
        pieces = group.of_state(state.scratch["direction"])
        self.adam_pass(state, group, update, pieces, self.weight_decay, -1.0, self.epsilon)
        for piece in () if self.epsilon else pieces:
            piece.nan_to_num_(0.0, 0.0, 0.0)
        return pieces

    @abstractmethod
    def direction_sums(self, state: OptimizerState, group: ParameterGroup, update: Update) -> Tensor:
        """Writes the group's direction. Returns its pieces' sums, [pieces, 2]."""

    @abstractmethod
    def ratios(self, sums: Tensor) -> Tensor:
        """[tensors, 2] -> [tensors]: what multiplies the learning rate."""


@dataclass(frozen=True, kw_only=True)
class Lamb(_RateForEachTensor):
    """Adam's direction, scaled for each tensor by the ratio of the weight's norm to the direction's."""

    ratio_bounds: tuple[float, float] = (-math.inf, math.inf)

    def direction_sums(self, state: OptimizerState, group: ParameterGroup, update: Update) -> Tensor:
        pieces = self._write_direction(state, group, update)
        return torch.stack([squared_norms(group.of_flat(state.buffers.values)), squared_norms(pieces)], dim=1)

    def ratios(self, sums: Tensor) -> Tensor:
        return torch.where((sums > 0).all(dim=1), (sums[:, 0] / sums[:, 1]).sqrt().clamp(*self.ratio_bounds), 1.0)


@dataclass(frozen=True, kw_only=True)
class ApexLamb(Lamb):
    """As NVIDIA's FusedLAMB by default: a tensor without weight decay takes Adam's step, with no ratio."""

    def for_parameter(self, name: str, parameter: Tensor) -> Self:
        settings = super().for_parameter(name, parameter)
        return settings if settings.weight_decay else replace(settings, ratio_bounds=(1.0, 1.0))


@dataclass(frozen=True, kw_only=True)
class StableAdamW(_RateForEachTensor):
    """AdamW that slows a tensor down while its gradient is larger than its second moment expects (Wortsman et al.)."""

    def new_state(self, buffers: FlatBuffers) -> OptimizerState:
        """The sizes of each group's pieces are copied to the device once, since each such copy waits for the GPU."""
        state = super().new_state(buffers)
        sizes = {each.names[0]: [piece.span.stop - piece.span.start for piece in each.pieces] for each in state.groups}
        state.scratch["sizes"] = {
            name: buffers.values.new_tensor(each, dtype=torch.float64) for name, each in sizes.items()
        }
        return state

    def direction_sums(self, state: OptimizerState, group: ParameterGroup, update: Update) -> Tensor:
        gradients, ratios = group.of_flat(state.buffers.gradients), group.of_state(state.scratch["direction"])
        gain, beta, correction = self.gain(update), self.betas[1], self.corrections(update)[1]
        # g / max(sqrt(v), epsilon), with v as this update will leave it. Adam's pass clears g, so this comes first.
        torch._foreach_copy_(ratios, group.of_state(state.moments[1]))
        torch._foreach_mul_(ratios, beta / correction)
        torch._foreach_addcmul_(ratios, gradients, gradients, value=(1 - beta) * gain**2 / correction)
        torch._foreach_clamp_min_(ratios, max(self.epsilon**2, 1e-30))
        torch._foreach_rsqrt_(ratios)
        torch._foreach_mul_(ratios, gradients)
        squares = squared_norms(ratios) * gain**2
        self._write_direction(state, group, update)
        return torch.stack([squares, state.scratch["sizes"][group.names[0]]], dim=1)

    def ratios(self, sums: Tensor) -> Tensor:
        return (sums[:, 0] / sums[:, 1]).clamp(min=1).rsqrt()
