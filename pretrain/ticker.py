"""Logs a long job's progress and ETA, at intervals that grow from 10 seconds to 5 minutes."""

import logging
import time
from datetime import timedelta

log = logging.getLogger(__name__)


class Ticker:
    def __init__(self, unit: str, total: int) -> None:
        self._unit, self._total, self._done = unit, total, 0
        self._started = self._shown = time.monotonic()

    def tick(self, note: str = "", count: int = 1) -> None:
        self._done += count
        now = time.monotonic()
        if now - self._shown >= min(300, max(10, (now - self._started) / 10)):
            self._shown = now
            left = timedelta(seconds=round((now - self._started) * max(0, self._total / self._done - 1)))
            log.info("%s %d/%d  %sETA %s", self._unit, self._done, self._total, note and f"{note}  ", left)
