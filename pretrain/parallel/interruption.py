"""Ending a Python call from a thread that watches it, without ending the caller's process."""

import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pretrain.errors import UserError

_WAKE = signal.SIGURG  # ignored by default, so one that arrives late does no harm


class _Interrupted(BaseException):
    """Code that carries on after an `Exception`, as the observers' does, must not catch it."""


@contextmanager
def interruptible() -> Iterator[Callable[[str], None]]:
    """Yields a function for other threads, which makes the block raise a UserError with the given message.

    In the main thread this also ends a wait. In another, it takes effect when the wait is over.
    """
    thread, messages, is_open = threading.get_ident(), list[str](), True
    is_main = thread == threading.main_thread().ident and signal.getsignal(_WAKE) is not None

    def wake(*_: object) -> None:
        if messages and is_open:
            raise _Interrupted

    def interrupt(message: str) -> None:
        messages.append(message)
        if is_open and is_main:
            signal.pthread_kill(thread, _WAKE)
        elif is_open:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Interrupted))

    previous = signal.signal(_WAKE, wake) if is_main else None
    try:
        yield interrupt
    except _Interrupted as place:
        raise UserError(messages[0]) from place
    finally:
        is_open = False
        if is_main:
            signal.signal(_WAKE, previous)
