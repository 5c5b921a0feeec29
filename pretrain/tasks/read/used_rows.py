"""The part of a labelled table that a task uses. Rejected rows are left out, and unused columns are named."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pretrain.data import column_key
from pretrain.errors import UserError
from pretrain.tasks.read import columns
from pretrain.tasks.read.columns import Row
from pretrain.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

_ANSWER = "answer"  # where Prodigy saves its verdict. Another column may say whether a paper or a claim was rejected
VERDICT_COLUMNS = (_ANSWER, "verdict")  # for a reader that has no --verdict-column
_ACCEPTED = {"accept", "accepted", "approve", "approved"}
_UNDECIDED = {"ignore", "ignored", "skip", "skipped"}
_NOT_ACCEPTED = {*_UNDECIDED, "reject", "rejected", "discard", "discarded"}
_VERDICTS = _ACCEPTED | _NOT_ACCEPTED


def used_rows(path: Path, used: Sequence[str], settings: TaskSettings) -> dict[int, Row]:
    """Those that no annotator rejected, with only the `used` columns, under their numbers from 1."""
    kept: dict[int, Row] = {}
    cells: dict[str, dict[int, str]] = defaultdict(dict)  # of each column, those that are filled, as `_word` gives them
    for number, row in enumerate(columns.rows(path, used, settings), 1):
        kept[number] = {name: row[name] for name in used}
        for name, value in row.items():
            if (name not in used or name == _ANSWER) and (word := _word(value)):
                cells[name][number] = word

    column = _verdict_column(path, cells, used, settings)
    name_unused(path, [name for name in cells if name not in (*used, column)])
    if column and (dropped := _dropped(path, column, cells[column], is_label=column in used)):
        log.info("Rejected %d of the %d rows of %s are left out, as %r says", len(dropped), len(kept), path, column)
        return {number: row for number, row in kept.items() if number not in dropped}
    return kept


def is_rejected(row: Row) -> bool:
    return any(_word(row.get(name)) in _NOT_ACCEPTED for name in VERDICT_COLUMNS)


def name_unused(path: Path | str, names: Iterable[str]) -> None:
    if unused := [name for name in names if name not in columns.IDS]:
        log.info("Unused   columns of %s: %s", path, columns.quoted(unused, 100))


def _word(value: Any) -> str:
    """Enough of a cell to tell whether it is empty, or a verdict."""
    if isinstance(value, list | dict | bytes):
        return "..." * bool(value)
    return "" if value is None or value != value else str(value).strip()[:20].casefold()


def _dropped(path: Path, column: str, words: dict[int, str], is_label: bool) -> set[int]:
    """Where the verdict is itself the label, a rejection is one of its classes."""
    if not _ACCEPTED.isdisjoint(words.values()):  # then another word, such as pending, is neither yes nor no
        for number, word in words.items():
            if word not in _VERDICTS:
                raise UserError(
                    f"{path}, row {number}: {column} is {word!r}, and not accept, reject or ignore: "
                    "correct it or, to use every row, pass --verdict-column none"
                )
    return {number for number, word in words.items() if word in (_UNDECIDED if is_label else _NOT_ACCEPTED)}


def _verdict_column(
    path: Path, cells: dict[str, dict[int, str]], used: Sequence[str], settings: TaskSettings
) -> str | None:
    given = column_key(settings.verdict_column or "")
    if given == "none":
        return None
    if given in cells:
        return given
    if given and path == settings.files[settings.first]:  # a test file may have been cleaned already
        raise UserError(f"--verdict-column {settings.verdict_column}: {path} has no verdicts in such a column")
    doubt = None
    for name, words in cells.items():
        counts = Counter(words.values())
        share = sum(counts[word] for word in _VERDICTS) / len(words)
        if name == _ANSWER and (share == 1 if name in used else share > 0.5):
            return name
        is_status = name not in used and (share > 0.5 or len(counts) <= min(5, len(words) / 2))
        if is_status and (odd := _NOT_ACCEPTED.intersection(counts)):
            doubt = doubt or f"{name!r} marks rows as {min(odd)!r}: to leave those out, pass --verdict-column {name!r}"
    if doubt:
        raise UserError(f"{path}: the column {doubt}; to use every row, pass --verdict-column none")
    return None
