"""The update itself: fused steps over this rank's pieces of the flat buffers."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pretrain import kernels
from pretrain.optim.muon import MatrixUpdater
from pretrain.optim.optimizers import Adam, Adaptive, Lamb, Muon, Optimizer
from pretrain.parallel.buffers import FlatBuffers, Piece

_LONG_AGO = 1e9  # a step count at which bias correction has no effect


def squared_norms(tensors: list[Tensor]) -> Tensor:
    """[len(tensors)] in float64, of one-dimensional tensors."""
    if tensors[0].device.type != "cpu":
        return torch.stack(torch._foreach_norm(tensors)).double().square()
    # The CPU's norm adds in fp32 from end to end, and loses digits over millions of elements. Rows keep it exact.
    totals = []
    for tensor in tensors:
        whole = len(tensor) - len(tensor) % 1024
        rows = torch.cat([tensor[:whole].view(-1, 1024).norm(dim=1), tensor[whole:]]).double()
        totals.append(rows.dot(rows))
    return torch.stack(totals)


@dataclass
class _Family:
    """The pieces that share their settings, and so one fused call."""

    settings: Optimizer
    pieces: list[Piece]
    _views: dict[Tensor, list[Tensor]] = field(default_factory=dict)  # a GPU would stand idle while they are cut

    def of_flat(self, flat: Tensor) -> list[Tensor]:
        return self._views.get(flat) or self._views.setdefault(flat, [flat[piece.span] for piece in self.pieces])

    def of_state(self, state: Tensor) -> list[Tensor]:
        return self._views.get(state) or self._views.setdefault(state, [state[piece.state] for piece in self.pieces])


class Updater:
    """Holds the optimizer's state for the pieces that this rank owns."""

    def __init__(self, optimizer: Optimizer, buffers: FlatBuffers) -> None:
        if unknown := optimizer.overrides.keys() - buffers.parameters.keys():
            raise ValueError(f"the optimizer's overrides name no trainable parameter: {', '.join(sorted(unknown))}")
        self._buffers = buffers
        self.moments = [self._new_state() for _ in range(2 if isinstance(optimizer, Adaptive) else 0)]
        self._direction = self._new_state() if isinstance(optimizer, Lamb) else None
        self._kernels = kernels.load() if self.moments and buffers.values.is_cpu else None
        self._numbers = {name: number for number, name in enumerate(buffers.parameters)}
        self._families: list[_Family] = []
        self._matrices = MatrixUpdater(optimizer, buffers, self.moments[0]) if isinstance(optimizer, Muon) else None
        for piece in buffers.pieces:
            if isinstance(optimizer, Muon) and piece.name in optimizer.matrices:
                continue
            settings = optimizer.for_parameter(piece.name, buffers.parameters[piece.name])
            family = next((family for family in self._families if family.settings == settings), None)
            if family is None:
                self._families.append(family := _Family(settings, []))
            family.pieces.append(piece)

    @torch.no_grad()
    def apply(self, learning_rate: float, count: int, divisor: float, norm: float) -> None:
        """Make update number `count`, from 1, and zero the gradients.

        The true gradient is the buffer's over `divisor`, and has `norm`.
        """
        buffers = self._buffers
        for family in self._families:
            settings, weights = family.settings, family.of_flat(buffers.values)
            gain = settings.gain(divisor, norm)
            if isinstance(settings, Lamb):
                assert self._direction is not None
                direction = family.of_state(self._direction)
                self._adam(family, direction, settings.weight_decay, -1.0, settings.epsilon, count, gain)
                if not settings.epsilon:
                    for piece in direction:
                        piece.nan_to_num_(0.0, 0.0, 0.0)
            elif isinstance(settings, Adam):
                keep, rate, epsilon = 1 - learning_rate * settings.weight_decay, learning_rate, settings.epsilon
                if settings.decay_after_update:
                    rate, epsilon = rate * keep, epsilon / math.sqrt(_corrections(settings, count)[1])
                self._adam(family, weights, keep, rate, epsilon, count, gain)
            else:
                torch._foreach_add_(weights, family.of_flat(buffers.gradients), alpha=-learning_rate * gain)
        if self._direction is not None:
            self._follow_trust_ratios(self._direction, learning_rate)
        if self._matrices is not None:
            self._matrices.apply(learning_rate, divisor, norm)
        if self._kernels is None or buffers.sharded or self._matrices:  # otherwise the kernel has done it in passing
            buffers.gradients.zero_()
        buffers.share_values()

    def _adam(
        self, family: _Family, targets: list[Tensor], keep: float, rate: float, epsilon: float, count: int, gain: float
    ) -> None:
        """targets = keep * weights - rate * Adam's direction, with the gradient multiplied by `gain`."""
        settings, values = family.settings, self._buffers.values
        assert isinstance(settings, Adaptive)
        weights, gradients = family.of_flat(values), family.of_flat(self._buffers.gradients)
        means, squares = (family.of_state(moment) for moment in self.moments)
        first, second = _corrections(settings, count)
        if self._kernels is not None:
            numbers = [float(x) for x in (gain, *settings.betas, keep, rate / first, second**-0.5, epsilon)]
            for tensors in zip(targets, weights, gradients, means, squares, strict=True):
                self._kernels.call("adam", *tensors, len(tensors[0]), *numbers)
            return
        if isinstance(settings, Lamb):
            torch._foreach_copy_(targets, weights)
        torch._fused_adamw_(
            targets,
            gradients,
            means,
            squares,
            [],
            [values.new_full((), count if settings.bias_correction else _LONG_AGO)] * len(targets),
            lr=rate,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            weight_decay=(1 - keep) / rate if rate else 0.0,
            eps=epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=values.new_full((), 1 / gain),
        )

    def _follow_trust_ratios(self, direction: Tensor, learning_rate: float) -> None:
        """LAMB's ratios are of whole tensors, so sharding does not change them."""
        buffers = self._buffers
        squares = direction.new_zeros(len(self._numbers), 2, dtype=torch.float64)  # of the weight and the direction
        for family in self._families:
            norms = [squared_norms(family.of_flat(buffers.values)), squared_norms(family.of_state(direction))]
            for piece, pair in zip(family.pieces, torch.stack(norms, dim=1), strict=True):
                squares[self._numbers[piece.name]].add_(pair)
        if buffers.sharded:
            buffers.transport.all_reduce(squares.view(-1))()
        for family in self._families:
            assert isinstance(family.settings, Lamb)
            bounded = (squares[:, 0] / squares[:, 1]).sqrt().clamp(*family.settings.ratio_bounds)
            ratios = torch.where((squares > 0).all(dim=1), bounded, 1.0).float()
            for piece in family.pieces:
                ratio = ratios[self._numbers[piece.name]]
                buffers.values[piece.span].addcmul_(direction[piece.state], ratio, value=-learning_rate)

    def _new_state(self) -> Tensor:
        return self._buffers.values.new_zeros(self._buffers.state_size)


def _corrections(settings: Adaptive, count: int) -> list[float]:
    return [1 - beta**count if settings.bias_correction else 1.0 for beta in settings.betas]
