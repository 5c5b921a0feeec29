"""Which network NCCL uses. It silently falls back to TCP sockets, and names its choice only in its INFO log."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pretrain.parallel.launcher import say

_FABRICS = {"InfiniBand, RoCE or EFA": Path("/sys/class/infiniband"), "Slingshot": Path("/sys/class/cxi")}


@contextmanager
def logged() -> Iterator[Callable[[], str | None]]:
    """Enter before NCCL starts. Yields a function that reads the network's name. NCCL's warnings are still shown."""
    level = os.environ.get("NCCL_DEBUG", "").upper()
    with tempfile.NamedTemporaryFile("r", prefix="pretrain-nccl-", errors="replace") as log:
        ours = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": log.name}
        before = {name: os.environ.get(name) for name in ours}
        os.environ.update(ours)

        def network() -> str | None:
            log.seek(0)
            found = re.search(r"Using network (.+)", log.read())
            return found[1].strip() if found else None

        try:
            yield network
        finally:
            for name, value in before.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})
            log.seek(0)
            for line in log:
                if "NCCL WARN" in line or level in ("INFO", "TRACE"):
                    say(line.rstrip())


def unused_fabric(network: str | None) -> str | None:
    """The kind of fast network that this node has, if NCCL uses sockets instead."""
    present = (name for name, devices in _FABRICS.items() if any(devices.glob("*")))
    return next(present, None) if network == "Socket" else None
