"""The command line. Each command is a module with `main(argv, group)`."""

import importlib
import logging
import sys
import traceback

from pretrain.errors import UserError
from pretrain.parallel import Group, connect, launcher
from pretrain.run import signals

COMMANDS = ("prepare", "check", "evaluate", "finetune", "export", "report")
_BAD_INPUT, _CRASH = 2, 1


def main(argv: list[str]) -> int:
    signals.leave_at_once()
    try:
        group = connect()
    except (UserError, OSError) as error:
        launcher.report_alone(f"pretrain: error: {error}")
        return _BAD_INPUT
    _log_from_rank_zero(group)
    try:
        code = dispatch(argv, group)
    except (UserError, OSError) as error:
        if not group.all_fail_within(10):
            print(f"pretrain: error on rank {group.rank}: {_one_line(error)}", file=sys.stderr, flush=True)
            group.abort(_BAD_INPUT)
        if group.rank == 0:
            print(f"pretrain: error: {_one_line(error)}", file=sys.stderr, flush=True)
        code = _BAD_INPUT
    except Exception:
        if group.size == 1:
            raise
        print(
            f"pretrain: rank {group.rank} on {group.hosts[group.rank]} failed:\n{traceback.format_exc()}",
            file=sys.stderr,
            flush=True,
        )
        group.abort(_CRASH)
    group.close()
    return code


def dispatch(argv: list[str], group: Group) -> int:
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


def _log_from_rank_zero(group: Group) -> None:
    class Lines(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # Looked up each time, since a progress bar stands in for the stream while it is shown.
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)

    log = logging.getLogger("pretrain")
    log.addHandler(Lines() if group.rank == 0 else logging.NullHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
