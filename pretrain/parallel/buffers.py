"""Parameters and gradients in flat buffers, cut into buckets that are divided among the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pretrain.parallel.group import Group

_ALIGNMENT = 64  # elements; keeps every tensor and every rank's part on a 256-byte boundary
BUCKET_ELEMENTS = 8 << 20


@dataclass(frozen=True)
class Piece:
    """The range of one parameter that this rank updates."""

    name: str
    span: slice  # in the flat buffers
    state: slice  # in this rank's optimizer state


class FlatBuffers:
    """Moves the parameters into one fp32 buffer and their gradients into another; both become views.

    Every bucket is `size` equal parts. With `sharded`, rank r updates only the r-th part of each bucket, so a
    bucket can be reduce-scattered as soon as its gradients exist.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], group: Group, sharded: bool) -> None:
        self.parameters = dict(parameters)
        self.group = group
        self.sharded = sharded and group.size > 1
        device = next(iter(parameters.values())).device
        self.transport = group.transport(device)

        self.spans: dict[str, slice] = {}
        end = 0
        for name, parameter in parameters.items():
            self.spans[name] = slice(end, end + parameter.numel())
            end = _round_up(end + parameter.numel(), _ALIGNMENT)
        total, step = (_round_up(count, _ALIGNMENT * group.size) for count in (end, BUCKET_ELEMENTS))
        self.buckets = [slice(start, min(start + step, total)) for start in range(0, total, step)]

        self.values = torch.zeros(total, dtype=torch.float32, device=device)
        self.gradients = torch.zeros_like(self.values)
        for name, view in self.by_name(self.values).items():
            parameters[name].data = view.copy_(parameters[name].detach())
        self._gradient_views = self.by_name(self.gradients)
        self.attach_gradients()

        self.parts = [self._part(bucket) for bucket in self.buckets]
        self.owned = self.parts if self.sharded else [slice(0, total)]
        self.state_size = sum(span.stop - span.start for span in self.owned)
        self.pieces = self._pieces()

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a whole flat tensor, shaped like the parameters."""
        return {name: flat[span].view(self.parameters[name].shape) for name, span in self.spans.items()}

    def attach_gradients(self) -> None:
        """`Module.zero_grad` drops the views, after which gradients would silently miss the buffer."""
        for name, view in self._gradient_views.items():
            if self.parameters[name].grad is not view:
                self.parameters[name].grad = view

    def share_values(self) -> None:
        """After a sharded update, fetch the parts that other ranks updated."""
        if self.sharded:
            for bucket in self.buckets:
                self.transport.all_gather(self.values[bucket])

    def gather_state(self, state: Tensor, whole: Tensor | None) -> None:
        """Join the ranks' optimizer state into `whole`, a bucket at a time. Ranks that pass None only contribute."""
        if not self.sharded:
            if whole is not None:
                whole.copy_(state)
            return
        lengths = [part.stop - part.start for part in self.parts]
        for bucket, mine in zip(self.buckets, state.split(lengths), strict=True):
            joined = state.new_empty(bucket.stop - bucket.start)
            joined.chunk(self.group.size)[self.group.rank].copy_(mine)
            self.transport.all_gather(joined)
            if whole is not None:
                whole[bucket].copy_(joined)

    def scatter_state(self, tensors: Mapping[str, Tensor], state: Tensor) -> None:
        """Take this rank's pieces of whole tensors. A parameter that was frozen until now is not in `tensors`."""
        for piece in filter(lambda piece: piece.name in tensors, self.pieces):
            start = piece.span.start - self.spans[piece.name].start
            state[piece.state].copy_(tensors[piece.name].flatten()[start : start + piece.span.stop - piece.span.start])

    def checksum(self) -> list[int]:
        """Equal on ranks whose weights agree bit for bit."""
        bits = [self.values[bucket].view(torch.int64).sum() for bucket in self.buckets]
        return torch.stack(bits).tolist()

    def _part(self, bucket: slice) -> slice:
        length = (bucket.stop - bucket.start) // self.group.size
        start = bucket.start + self.group.rank * length
        return slice(start, start + length)

    def _pieces(self) -> list[Piece]:
        pieces, before = [], 0
        for owned in self.owned:
            shift = before - owned.start
            for name, span in self.spans.items():
                start, stop = max(span.start, owned.start), min(span.stop, owned.stop)
                if start < stop:
                    pieces.append(Piece(name, slice(start, stop), slice(start + shift, stop + shift)))
            before += owned.stop - owned.start
        return pieces


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
