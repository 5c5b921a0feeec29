"""One pass over a run's rows, with the rules that watched it live."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from pretrain.errors import UserError
from pretrain.run.health import Facts, Finding, Monitor
from pretrain.run.metric_rows import is_evaluated, predicts_words, training_loss
from pretrain.store.migrations.runs import migrate_row
from pretrain.store.run_folder import RunFolder

_COLUMNS = (
    *("step", "loss", "learning_rate", "grad_norm", "loss_scale", "skipped", "tokens", "total_tokens"),
    *("seconds", "compute_seconds", "data_seconds"),
)


@dataclass(frozen=True)
class Review:
    folder: RunFolder
    status: dict[str, Any]
    monitor: Monitor
    warnings: list[Finding]  # as the run gave them
    columns: dict[str, NDArray[np.float64]]  # [steps] each, NaN for null
    evaluations: list[dict[str, Any]]

    @property
    def steps(self) -> int:
        return len(self.columns["step"])

    @property
    def step(self) -> int:
        """The last one. A branch has no rows for its parent's steps."""
        return int(self.columns["step"][-1]) if self.steps else 0

    @property
    def trained_loss(self) -> str:
        """What to call the column `loss`."""
        return (
            "loss on masked words"
            if predicts_words(self.monitor.facts.eval_before or next(iter(self.evaluations), {}))
            else "loss on queries' vectors"
        )

    @cached_property
    def seconds_so_far(self) -> NDArray[np.float64]:
        """[steps], without start-ups, evaluations and waits in a queue."""
        return np.nancumsum(self.columns["seconds"])


def review(folder: RunFolder) -> Review:
    status = folder.read_status()
    if status is None:
        raise UserError(f"{folder.path} is not a run's folder: name the --output-dir of a run that has started")
    monitor = Monitor(Facts.read(folder) or Facts(max_steps=status.get("max_steps", 0)))
    values, warnings, evaluations = array("d"), [], []
    row: dict[str, Any] = {"total_tokens": 0}
    for number, line in enumerate(_whole_lines(folder.metrics), 1):
        try:
            row = migrate_row(from_json(line), row["total_tokens"])
            warnings += monitor.observe(row)
            row["loss"] = training_loss(row)  # the watched one, in place of their sum
            values.extend([nan if (value := row.get(name)) is None else value for name in _COLUMNS])
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            if line.isspace():
                continue
            raise UserError(f"{folder.metrics}, line {number}: this is not a row that a run wrote") from None
        if is_evaluated(row):
            evaluations.append(row)
    columns = dict(zip(_COLUMNS, np.frombuffer(values).reshape(-1, len(_COLUMNS)).T, strict=True))
    return Review(folder, status, monitor, warnings, columns, evaluations)


def _whole_lines(path: Path) -> Iterator[str]:
    """A live run may be in the middle of its last line."""
    if path.exists():
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            yield from (line for line in file if line.endswith(("\n", "}")))
