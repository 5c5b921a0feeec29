"""The command line. Each command is a module with `main(argv, group)`."""

import contextlib
import importlib
import logging
import signal
import sys
import traceback
from typing import TYPE_CHECKING, NoReturn

from pretrain.errors import UserError
from pretrain.run import signals

if TYPE_CHECKING:
    from pretrain.parallel import Group

COMMANDS = ("prepare", "check", "evaluate", "finetune", "export", "report")
_BAD_INPUT, _CRASH = 2, 1


def main(argv: list[str]) -> int:
    signals.leave_at_once()  # before any slow import
    from pretrain.parallel import connect
    from pretrain.parallel.group import RankLost
    from pretrain.parallel.launcher import report_alone, say

    try:
        group = connect()
    except (UserError, OSError) as error:
        report_alone(f"pretrain: error: {_one_line(error)}")
        return _BAD_INPUT
    here = f"rank {group.rank} on {group.hosts[group.rank]}"

    def abort(message: str, code: int) -> NoReturn:
        signals.ignore()
        with contextlib.suppress(OSError, RuntimeError):  # a signal may have come in the middle of a write
            sys.stdout.flush()
        say(f"pretrain: {message}")
        group.abort(code)

    signals.leave_at_once(lambda number: abort(f"{here} left on {signal.Signals(number).name}", signals.INTERRUPTED))
    _log_from_rank_zero(group)
    try:
        code = dispatch(argv, group)
    except (UserError, OSError) as error:
        signals.ignore()
        if isinstance(error, RankLost) or not group.all_fail_within(10):
            abort(f"error: {_one_line(error)} ({here})", _CRASH if isinstance(error, RankLost) else _BAD_INPUT)
        if group.rank == 0:
            say(f"pretrain: error: {_one_line(error)}")
        code = _BAD_INPUT
    except BaseException:
        if group.size == 1:
            raise
        abort(f"{here} failed:\n{traceback.format_exc()}", _CRASH)
    signals.ignore()
    with contextlib.suppress(OSError):
        sys.stdout.flush()  # a launcher may end this rank as soon as another has exited
    with contextlib.suppress(RankLost):
        group.close()
    return code


def dispatch(argv: list[str], group: "Group") -> int:
    command, flags = (argv[0], argv[1:]) if argv and argv[0] in COMMANDS else ("train", argv)
    try:
        code: int = importlib.import_module(f"pretrain.cli.{command}").main(flags, group)
    except Help as request:
        if group.rank == 0:
            print(request)
        return 0
    return code


class Help(Exception):
    """Text that was asked for in place of the command's work."""


def _one_line(error: Exception) -> str:
    return " ".join(str(error).splitlines())


def _log_from_rank_zero(group: "Group") -> None:
    class Lines(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # Looked up each time, since a progress bar stands in for the stream while it is shown.
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)

    log = logging.getLogger("pretrain")
    log.addHandler(Lines() if group.rank == 0 else logging.NullHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
