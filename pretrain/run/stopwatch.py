"""How long this rank computes, apart from waiting for the others. It tells a slow rank from those it holds up."""

import time

import torch

from pretrain.parallel import Group


class Stopwatch:
    """Runs from its making to the last `mark`. A GPU works behind the host, so there its own clock is read."""

    def __init__(self, device: torch.device, group: Group) -> None:
        self._group = group
        self._first = self._last = self._busy_clock()
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * (device.type == "cuda"))]
        for event in self._events:
            event.record()

    def mark(self) -> None:
        self._last = self._busy_clock()
        if self._events:
            self._events[1].record()

    def seconds(self) -> float:
        """Call it once the step's result is known: the events have then passed, and nothing waits."""
        return float(self._events[0].elapsed_time(self._events[1])) / 1000 if self._events else self._last - self._first

    def _busy_clock(self) -> float:
        return time.perf_counter() - self._group.seconds_waited
