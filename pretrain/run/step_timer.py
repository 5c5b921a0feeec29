"""Where a step's time goes. A rank's computing is timed apart from its waiting, which shows a slow rank."""

import time
from collections.abc import Callable
from typing import Any

import torch

from pretrain.model.ops.matmul_rate import matmul_rate
from pretrain.objectives import Objective
from pretrain.parallel import Group


class StepTimer:
    def __init__(self, objective: Objective, group: Group, beat: Callable[[], None]) -> None:
        """Collective."""
        self._group, self._beat = group, beat
        self._peak_flops = group.sum([matmul_rate(objective.device, objective.ops.dtype)])[0]
        # A GPU works behind the host, so there its own clock is read.
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * (objective.device.type == "cuda"))]

    def start(self) -> None:
        self._started = time.perf_counter()

    def fetched(self) -> None:
        self._data_seconds = time.perf_counter() - self._started
        self._first = self._last = time.perf_counter() - self._group.seconds_waited
        for event in self._events:
            event.record()

    def computed(self) -> None:
        """After each micro-batch."""
        self._beat()
        self._last = time.perf_counter() - self._group.seconds_waited
        for event in self._events[1:]:
            event.record()

    def columns(self, tokens: int, flops: float) -> dict[str, Any]:
        """Collective. Call it once the step's result is known: the events have then passed, and nothing waits."""
        compute = self._events[0].elapsed_time(self._events[1]) / 1000 if self._events else self._last - self._first
        ranks = self._group.table([tokens, flops, self._data_seconds, compute])
        tokens, seconds = int(ranks[:, 0].sum()), time.perf_counter() - self._started
        return {
            "tokens": tokens,
            "max_rank_tokens": int(ranks[:, 0].max()),
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "utilisation": float(ranks[:, 1].sum()) / seconds / self._peak_flops,
            "data_seconds": float(ranks[:, 2].max()),
            "compute_seconds": float(ranks[:, 3].mean()),
            "max_rank_compute_seconds": float(ranks[:, 3].max()),
            "slowest_rank": int(ranks[:, 3].argmax()),
        }
