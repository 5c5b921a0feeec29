"""A logging handler that writes plain lines to stderr, from rank 0."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from pretrain.parallel.group import Group
from pretrain.privacy import without_secrets


class LogLines(logging.Handler):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group

    def emit(self, record: logging.LogRecord) -> None:
        group, prefix = self._group, "warning: " if record.levelno >= logging.WARNING else ""
        if getattr(record, "any_rank", False) and group.size > 1:  # a problem that only this rank sees
            prefix += f"for {group.name([group.rank])}, "
        elif group.rank:
            return
        with contextlib.suppress(OSError):  # its reader may have gone, as `tee` does on Ctrl-C
            # The stream is looked up each time, since a progress bar replaces it while it is shown.
            print(prefix + without_secrets(record.getMessage()), file=sys.stderr, flush=True)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drops our progress lines and warnings."""
    ours = logging.getLogger("pretrain")
    level = ours.level
    ours.setLevel(logging.ERROR)
    try:
        yield
    finally:
        ours.setLevel(level)
