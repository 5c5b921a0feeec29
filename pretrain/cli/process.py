"""A command as a process: its signals, its log, and one line and an exit code for whatever goes wrong."""

import contextlib
import json
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from pretrain.errors import UserError
from pretrain.os_errors import in_words
from pretrain.privacy import hide_secrets_in_logs
from pretrain.run.supervision import signals

if TYPE_CHECKING:
    from pretrain.parallel import Group

_BAD_INPUT, _CRASH = 2, 1


def run(command: Callable[["Group"], int]) -> int:
    signals.leave_at_once()  # before any slow import
    started = time.monotonic()
    from pretrain.parallel import connect
    from pretrain.parallel.group import RankLost
    from pretrain.parallel.launcher import report_alone, say

    try:
        group = connect()
    except (UserError, OSError) as error:
        report_alone(f"pretrain: error: {_one_line(error)}")
        return _BAD_INPUT
    group.command_started = started
    here = f"rank {group.rank} on {group.hosts[group.rank]}"

    def abort(message: str, code: int, wait: float = 0) -> NoReturn:
        signals.ignore()
        with contextlib.suppress(OSError, RuntimeError):  # a signal may have come in the middle of a write
            sys.stdout.flush()
        say(f"pretrain: {message}")
        time.sleep(wait)
        group.abort(code)

    signals.leave_at_once(lambda number: abort(f"{here} left on {signal.Signals(number).name}", signals.INTERRUPTED))
    _log_from_rank_zero(group)
    try:
        code = command(group)
    except (UserError, OSError) as error:
        signals.ignore()
        if isinstance(error, RankLost):  # a launcher reports the first rank that exits as the cause, so wait
            abort(f"error: {_one_line(error)} ({here})", _CRASH, wait=2)
        if not group.all_fail_within(10):
            abort(f"error: {_one_line(error)} ({here})", _BAD_INPUT)
        if group.rank == 0:
            say(f"pretrain: error: {_one_line(error)}")
        code = _BAD_INPUT
    except BaseException:
        if group.size == 1:
            raise
        abort(f"{here} failed:\n{traceback.format_exc()}", _CRASH)
    signals.ignore()
    _flush()  # a launcher may end this rank as soon as another has exited
    # Closing waits for collectives that are pending, which after an error may never finish.
    seconds = min(group.stall_timeout, 10 if code == _BAD_INPUT else 60)
    with contextlib.suppress(RankLost), group.deadline(seconds, "the ranks' connections did not close", code):
        group.close()
    return code


def show(text: str) -> None:
    """Print text, also if the locale lacks some of its letters or the reader has closed the pipe, as `head` does."""
    encoding = sys.stdout.encoding or "utf-8"
    with contextlib.suppress(BrokenPipeError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def show_json(result: dict[str, Any], group: "Group") -> None:
    """Collective."""
    group.on_root(lambda: print(json.dumps(result), flush=True))


def _one_line(error: Exception) -> str:
    return " ".join(in_words(error).splitlines())


def _log_from_rank_zero(group: "Group") -> None:
    from pretrain.parallel.log_lines import LogLines

    hide_secrets_in_logs()
    log = logging.getLogger("pretrain")
    log.addHandler(LogLines(group))
    log.setLevel(logging.INFO)
    log.propagate = False


def _flush() -> None:
    """Python would end with code 120 if a stream whose reader has gone still held text."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
