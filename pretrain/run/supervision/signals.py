"""The signals that mean "leave"."""

import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

INTERRUPTED = 75  # EX_TEMPFAIL: run it again
_SIGNALS = [getattr(signal, name) for name in ("SIGUSR1", "SIGTERM", "SIGINT") if hasattr(signal, name)]
# A dropped terminal, a limit on CPU time, and other schedulers' warning. They stay ignored, as under nohup.
_SIGNALS += [
    number
    for name in ("SIGHUP", "SIGXCPU", "SIGUSR2")
    if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN
]


@dataclass(frozen=True)
class _Leave:
    action: Callable[[int], object]

    def __call__(self, number: int, _frame: FrameType | None) -> None:
        ignore()
        self.action(number)


def leave_at_once(action: Callable[[int], object] = lambda _: os._exit(INTERRUPTED)) -> None:
    """Holds until training starts, as there is nothing to save before. `action` takes the signal's number."""
    for number in _SIGNALS:
        signal.signal(number, _Leave(action))


def ignore() -> None:
    """Launchers repeat a signal, and a late copy must not cut short a job that is leaving already."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class Signals:
    """While entered, a signal is only noted, so that the ranks can agree on a step to save."""

    def __init__(self) -> None:
        self.received = 0
        self._first_interrupt = float("inf")
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            ours = [number for number in _SIGNALS if signal.getsignal(number) is not None]  # C's cannot be put back
            self._previous = {number: signal.signal(number, self._note) for number in ours}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_IGN if isinstance(handler, _Leave) else handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self.received = number
        if number == signal.SIGINT:
            # A second Ctrl-C does not wait. One press can arrive twice, from the terminal and from the launcher.
            self._first_interrupt = min(self._first_interrupt, time.monotonic())
            if time.monotonic() - self._first_interrupt > 1:
                if not isinstance(self._previous[number], _Leave):  # the process is the caller's, such as a notebook
                    raise KeyboardInterrupt
                os._exit(INTERRUPTED)
