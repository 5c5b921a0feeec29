"""An optimizer's state, for this rank's pieces of the flat buffers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain import kernels
from pretrain.parallel.buffers import FlatBuffers, Piece


class Update(NamedTuple):
    learning_rate: float
    number: int  # from 1
    divisor: float  # the true gradient is the buffer's divided by this
    norm: float  # of the true gradient


@dataclass
class ParameterGroup:
    """The parameters that share their settings, and so one fused call. Under ZeRO a rank may have no piece of them."""

    settings: Any  # an Optimizer
    names: list[str] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    _views: dict[Tensor, list[Tensor]] = field(default_factory=dict)  # cached: slicing each step would stall a GPU

    def of_flat(self, flat: Tensor) -> list[Tensor]:
        return self._views.get(flat) or self._views.setdefault(flat, [flat[piece.span] for piece in self.pieces])

    def of_state(self, state: Tensor) -> list[Tensor]:
        return self._views.get(state) or self._views.setdefault(state, [state[piece.state] for piece in self.pieces])


class OptimizerState:
    def __init__(self, optimizer: Any, buffers: FlatBuffers) -> None:
        """Collective."""
        self.buffers = buffers
        self.moments = [buffers.values.new_zeros(buffers.state_size) for _ in range(optimizer.moments)]
        self.scratch: dict[str, Any] = {}  # what an optimizer keeps between steps, but need not save
        library = kernels.load() if self.moments and buffers.values.is_cpu else None
        # torch's Adam rounds differently from ours, so ranks that mixed the two would drift apart.
        self.kernels = library if all(buffers.group.gather(library is not None)) else None
        self.groups: list[ParameterGroup] = []
        for name, parameter in buffers.parameters.items():
            settings = optimizer.for_parameter(name, parameter)
            if not (group := next((each for each in self.groups if each.settings == settings), None)):
                self.groups.append(group := ParameterGroup(settings))
            group.names.append(name)
            group.pieces += [piece for piece in buffers.pieces if piece.name == name]

    def whole_moments(self) -> list[dict[str, Tensor]]:
        """Collective. A CPU copy of each moment by parameter name, with every rank's pieces joined."""
        moments = []
        for moment in self.moments:
            self.buffers.gather_state(moment, whole := torch.empty_like(self.buffers.values, device="cpu"))
            moments.append(self.buffers.by_name(whole))
        return moments


def squared_norms(tensors: list[Tensor], library: kernels.Kernels | None = None) -> Tensor:
    """[len(tensors)] in float64, of one-dimensional tensors."""
    if tensors[0].device.type != "cpu":
        return torch.stack(torch._foreach_norm(tensors)).double().square()
    # The CPU's norm adds in fp32 from end to end, and loses digits over millions of elements. Short rows avoid that.
    totals = []
    for tensor in tensors:
        if library is not None:
            library.call(
                "sums_of_squares", sums := tensor.new_empty(-(-len(tensor) // 4096)), tensor, len(tensor), 4096
            )
            totals.append(sums.sum(dtype=torch.float64))
            continue
        whole = len(tensor) - len(tensor) % 1024
        rows = torch.cat([tensor[:whole].view(-1, 1024).norm(dim=1), tensor[whole:]]).double()
        totals.append(rows.dot(rows))
    return torch.stack(totals)
