"""Reading a row of metrics, whatever the objective: its first loss is the one that is watched."""

import functools
from collections.abc import Mapping
from typing import Any

Row = Mapping[str, Any]


def training_loss(row: Row) -> float | None:
    return _first(row, "", "_loss")


def eval_loss(row: Row, suffix: str = "") -> float | None:
    """A further evaluation set has its name as `suffix`, after a slash."""
    return _first(row, "eval_", f"_loss{suffix}")


def eval_accuracy(row: Row) -> float:
    return _first(row, "eval_", "_accuracy") or 0.0


def further_losses(row: Row) -> dict[str, tuple[float, float | None]]:
    """The first set's held-out losses other than the watched one, each with its baseline if it has one."""
    names = [name[5:-5] for name in row if name.startswith("eval_") and name.endswith("_loss") and "/" not in name]
    found = {name: (row[f"eval_{name}_loss"], row.get(f"eval_{name}_baseline")) for name in names[1:]}
    return {f"{name}_loss": each for name, each in found.items() if each[0] is not None}


def loss_name(row: Row) -> str:
    """What to call the watched loss. Among several it goes by its column."""
    return next(name[5:] for name in row if name.startswith("eval_")) if further_losses(row) else "loss"


def describe_further_losses(row: Row) -> list[str]:
    return [
        f"{name} {loss:.3f}" + ("" if blind is None else f" (a blind guess: {blind:.3f})")
        for name, (loss, blind) in further_losses(row).items()
    ]


def baseline(row: Row) -> tuple[float | None, str]:
    """What the watched loss would be with nothing learned, and by what."""
    if "unigram_loss" in row:
        return row["unigram_loss"], "word frequencies alone"
    return _first(row, "eval_", "_baseline"), "a blind guess"


def predicts_words(row: Row) -> bool:
    return "unigram_loss" in row or not is_evaluated(row)


def is_evaluated(row: Row) -> bool:
    return any(name.startswith("eval_") for name in row)


def chart_values(row: Row) -> dict[str, float]:
    """Under the names that dashboards group them by."""
    return {_tag(name): float(value) for name, value in row.items() if name != "step" and value is not None}


@functools.cache
def _tag(name: str) -> str:
    if name.startswith("health/"):
        return name
    is_eval = name.startswith(("eval_", "unigram_"))
    return f"eval/{name.removeprefix('eval_')}" if is_eval else f"train/{name}"


def _first(row: Row, prefix: str, suffix: str) -> float | None:
    return next((value for name, value in row.items() if name.endswith(suffix) and name.startswith(prefix)), None)
