"""Writing a command's files after its work, so that one failure loses neither the other files nor the result."""

from collections.abc import Callable
from typing import Any

from pretrain.cli import UnsavedError
from pretrain.errors import UserError
from pretrain.parallel.group import Group, RankLost


def save_all(result: dict[str, Any], group: Group, *writes: Callable[[], object]) -> None:
    """Collective. Rank 0 tries every write. If any fails, the error carries `result`, which is still printed."""
    failures = []
    for write in writes:
        try:
            group.on_root(write)
        except RankLost:
            raise
        except UserError as error:
            failures.append(str(error))
    if failures:
        raise UnsavedError("; ".join(failures), result)
