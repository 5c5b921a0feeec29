"""Sums the flat gradient over ranks, bucket by bucket, while the backward pass is still running."""

import torch
from torch import Tensor

from pretrain.parallel.buffers import FlatBuffers
from pretrain.parallel.transport import Wait


def sums_well_in(dtype: torch.dtype, ranks: int) -> bool:
    """A ring allreduce rounds its sum at every rank. Up to these counts of ranks, the error stays within 0.5%."""
    return ranks <= {torch.float16: 256, torch.bfloat16: 8}.get(dtype, ranks)


class Reducer:
    """Buckets always go last to first, as a backward pass fills them, so that all ranks send in the same order."""

    def __init__(self, buffers: FlatBuffers, wire_dtype: torch.dtype = torch.float32) -> None:
        self._buffers = buffers
        # Allocated once, so that a rank that is out of memory can still send what the others wait for.
        is_narrow = buffers.group.size > 1 and wire_dtype != torch.float32
        self._wire = torch.empty_like(buffers.gradients, dtype=wire_dtype) if is_narrow else None
        self.wire_divisor = 1.0  # a power of two, which keeps a 16-bit sum within its range
        self._members = [
            {name for name, span in buffers.spans.items() if span.start < bucket.stop and bucket.start < span.stop}
            for bucket in buffers.buckets
        ]
        self._ready: set[str] | None = None
        self._unsent = len(buffers.buckets)
        self._in_flight: list[tuple[Tensor, Tensor, Wait]] = []

    def begin(self) -> None:
        """The next backward pass completes the gradient: send each bucket as soon as it is final."""
        self._ready = set()

    def finish(self) -> None:
        """Send what is left, and wait for all sums."""
        self._ready = None
        if self._buffers.values.is_cuda and self._buffers.group.size > 1:
            # NCCL never blocks the host, so only this tells a hung GPU from those that wait for it.
            self._buffers.group.gpu_is_done = torch.cuda.current_stream().record_event().query
        while self._unsent:
            self._send()
        for gradient, sent, wait in self._in_flight:
            wait()
            if sent is not gradient:
                gradient.copy_(sent)
                if self.wire_divisor != 1:
                    gradient.mul_(self.wire_divisor)
        self._in_flight.clear()
        self._unsent = len(self._buffers.buckets)

    def keep_one_copy(self) -> None:
        """Leave each summed element on one rank only, so that a later reduction counts it once."""
        gradients = self._buffers.gradients
        for bucket, part in zip(self._buffers.buckets, self._buffers.parts, strict=True):
            gradients[bucket.start : part.start].zero_()
            gradients[part.stop : bucket.stop].zero_()

    def on_gradient(self, name: str) -> None:
        """The backward pass has added this parameter's gradient."""
        if self._ready is None:
            return
        if name in self._ready and any(name in members for members in self._members[self._unsent :]):
            raise RuntimeError(
                f"{name} got a second gradient after its first was sent to the other ranks; "
                "checkpoint shared modules with use_reentrant=False"
            )
        self._ready.add(name)
        while self._unsent and self._members[self._unsent - 1] <= self._ready:
            self._send()

    def _send(self) -> None:
        self._unsent -= 1
        buffers, bucket = self._buffers, self._buffers.buckets[self._unsent]
        sent = gradient = buffers.gradients[bucket]
        if self._wire is not None:
            sent = torch.mul(gradient, 1 / self.wire_divisor, out=self._wire[bucket])
        reduce = buffers.transport.reduce_scatter if buffers.sharded else buffers.transport.all_reduce
        self._in_flight.append((gradient, sent, reduce(sent)))
