"""Tables with any number of labels for each text: in a list, in one cell, or each in a column of its own."""

import ast
import json
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from pretrain.data import column_key
from pretrain.data.read.labelled import LABEL_LISTS, TEXTS
from pretrain.errors import UserError
from pretrain.tasks.read import columns
from pretrain.tasks.read.examples import Examples, Splits
from pretrain.tasks.read.label_names import (
    SEPARATORS,
    joined_cell,
    keys_for_model,
    keys_in,
    label_text,
    learned_labels,
    model_labels,
)
from pretrain.tasks.read.used_rows import used_rows
from pretrain.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

_MARKS = dict.fromkeys(("1", "true", "yes", "x"), True) | dict.fromkeys(("0", "false", "no", ""), False)
_QUOTED = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*{quote}" for quote in "'\"")
_ITEM = re.compile(rf"{_QUOTED}|[^\s,]+")
_INNER_SIGN = re.compile(r"\w[\s#+/&^~*@\\]+\w")
_MOST_LABELS = 10_000


@dataclass(frozen=True)
class LabelSets:
    text_columns: tuple[str, ...]
    label_columns: tuple[str, ...]
    labels: list[str]  # those of the training examples, and then those that only the others have
    learned: int  # how many the training examples have
    splits: Splits  # whose targets are lists of labels' numbers


def has_label_lists(path: Path, settings: TaskSettings) -> bool:
    names = [column_key(settings.label_column)] if settings.label_column else LABEL_LISTS
    return columns.holds_lists(path, settings) and any(
        isinstance(row.get(name), list) for row in columns.first_rows(path, settings) for name in names
    )


def read_label_sets(settings: TaskSettings, trained: Sequence[str] = ()) -> LabelSets:
    """`trained` has the labels of a model that is only scored."""
    files, first = settings.files, settings.files[settings.first]
    texts, sources = _columns(first, settings)
    read = {name: _read(path, texts, sources, settings) for name, path in files.items()}
    if len(sources) > 1:
        sets = {name: [_marked(files[name], sources, row) for row in each.targets] for name, each in read.items()}
    else:
        sets = _from_cells(files, sources[0], {name: [row[0] for row in each.targets] for name, each in read.items()})
    for name, each in sets.items():
        if not any(each):
            raise UserError(f"no example in {files[name]} has a label under {', '.join(sources[:10])}")

    known = model_labels(trained) or learned_labels(first, chain(*sets[settings.first]))
    keys = {name: (keys_for_model if trained else keys_in)(chain(*each), known) for name, each in sets.items()}
    unseen = dict(sorted((key, label) for each in keys.values() for label, key in each.items() if key not in known))
    if len(known) > _MOST_LABELS:
        raise UserError(f"{first} has {len(known):,} different labels, too many: see --label-column")
    if len(known) == 1:
        raise UserError(f"{first} has only one label, {next(iter(known.values()))[:40]!r}: use --task classes")
    if unseen:
        source = "the model's training" if trained else first
        log.warning("%s lacks, and so the model will miss, these labels: %s", source, columns.quoted(unseen.values()))
    if trained and all(known.keys().isdisjoint(each.values()) for each in keys.values()):
        raise UserError(f"{first} has none of the model's labels, which are {columns.quoted(trained)}")
    numbers = {key: number for number, key in enumerate(known | unseen)}
    splits = {
        name: Examples(read[name].inputs, [sorted({numbers[keys[name][label]] for label in own}) for own in each])
        for name, each in sets.items()
    }
    return LabelSets(texts, sources, [*(known | unseen).values()], len(known), splits)


def _columns(path: Path, settings: TaskSettings) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those of the text, and those of the labels."""
    head = columns.first_rows(path, settings)
    present, given = columns.names_in(head), tuple(map(column_key, settings.text_column))
    label = settings.label_column or next((name for name in LABEL_LISTS if name in present and name not in given), None)
    free = [name for name in present if name not in (*columns.IDS, *given)]
    marks = [name for name in free if all(_mark(row.get(name)) is not None for row in head)]
    if len(marks) < 2 and not label:  # so that a stray value is named as the cause
        marks = [name for name in free if sum(_mark(row.get(name)) is not None for row in head) > len(head) / 2]
    if len(marks) < 2 or settings.label_column or (label and label not in marks):
        texts, label = columns.text_and_label(path, settings.model_copy(update={"label_column": label}))
        return texts, (label,)
    rest = tuple(name for name in free if name not in marks)
    texts = given or next((names for names in TEXTS if set(names) <= set(rest)), rest if len(rest) == 1 else ())
    if not texts:
        raise columns.unclear(path, present, "say which one or two hold the text, with --text-column")
    for name in (name for name in rest if name not in texts):
        odd = [row.get(name) for row in head if _mark(row.get(name)) is None]
        if len(odd) < len(head) / 10:  # otherwise a typing error would silently drop this label
            raise _not_a_mark(path, name, odd[0])
    return texts, tuple(marks)


def _read(path: Path, texts: Sequence[str], sources: Sequence[str], settings: TaskSettings) -> Examples:
    """Its targets are the cells of `sources`."""
    inputs: list[Sequence[str]] = []
    cells, left_out = [], 0
    for row in used_rows(path, (*texts, *sources), settings).values():
        if any(own := [columns.cell(path, name, row[name]) for name in texts]):
            inputs.append(own)
            cells.append([row.get(name) for name in sources])
        else:
            left_out += any(row.get(name) for name in sources)
    if not inputs:
        raise UserError(f"{path} has no examples with a text")
    if left_out:
        log.warning("%s: left out %d of %d rows, which lack a text", path, left_out, left_out + len(inputs))
    return Examples(inputs, cells)


def _mark(value: Any) -> bool | None:
    text = "" if value is None or value != value else str(value).strip().casefold()
    return _MARKS.get(re.sub(r"(?<=\d)([.,]0*)?(e[-+]?0+)?$", "", text))


def _not_a_mark(path: Path, column: str, value: Any) -> UserError:
    return UserError(f"{path}: the column {column!r} stands for one label, but holds {str(value)[:40]!r}, not 0 or 1")


def _marked(path: Path, names: Sequence[str], cells: Sequence[Any]) -> list[str]:
    for name, value in zip(names, cells, strict=True):
        if _mark(value) is None:
            raise _not_a_mark(path, name, value)
    return [name for name, value in zip(names, cells, strict=True) if _mark(value)]


def _from_cells(files: dict[str, Path], column: str, cells: dict[str, list[Any]]) -> dict[str, list[list[str]]]:
    """All files are read in one way: by the same separator, and as labels or as a 0 or 1 for each label."""
    separator = _separator(chain(*cells.values()))
    sets = {name: [_items(files[name], column, value, separator) for value in each] for name, each in cells.items()}
    first = next(iter(files))
    if not any(map(_is_list, cells[first])):
        _refuse_unsplit(files[first], column, sets[first], separator)
    width = len(sets[first][0])
    if width < 2 or not all(len(own) == width and None not in map(_mark, own) for own in sets[first]):
        return sets
    for name, each in sets.items():
        if any(len(own) != width for own in each):
            raise UserError(f"{files[name]}: {column} must hold {width} zeros and ones, as in {files[first]}")
    names = [str(place) for place in range(width)]
    return {name: [_marked(files[name], names, own) for own in each] for name, each in sets.items()}


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] == "[]")


def _separator(cells: Iterable[Any]) -> str:
    texts = dict.fromkeys(value.strip() for value in cells if isinstance(value, str) and not _is_list(value))
    if usual := next((each for each in SEPARATORS if any(each in text for text in texts)), None):
        return usual
    return joined[1] if (joined := joined_cell(texts)) else SEPARATORS[0]


def _refuse_unsplit(path: Path, column: str, sets: list[list[str]], separator: str) -> None:
    """A combination of labels must not become a label of its own."""
    labels = dict.fromkeys(chain(*sets))
    if joined := joined_cell(labels, SEPARATORS + "#"):
        raise UserError(
            f"{path}: {column} has {separator!r} between labels, but also holds {joined[0][:40]!r}: use one sign "
            'throughout or, if that is one label, write each cell as a list, such as ["a", "b"]'
        )
    if max(map(len, sets)) == 1 and (odd := next(filter(_INNER_SIGN.search, labels), None)):
        raise UserError(
            f"{path}: no cell of {column} has , ; or | in it: if {odd[:40]!r} is several labels, put one of those "
            "between them; if it is one, write each cell as a list or, if every text has a label, pass --task classes"
        )


def _items(path: Path, column: str, value: Any, separator: str) -> list[str]:
    if isinstance(value, str) and _is_list(value):  # as JSON, pandas or NumPy writes it, the last with no commas
        text = value.strip()[1:-1]
        is_quoted = re.search(r"(^|,)\s*[\"']", text)
        value = list(map(_unquoted, _ITEM.findall(text))) if is_quoted else text.split("," if "," in text else None)
    parts = value if isinstance(value, list) else label_text(path, column, value).split(separator)
    return [label for part in parts if (label := label_text(path, column, part))]


def _unquoted(text: str) -> str:
    if text[0] not in "'\"":
        return text
    try:
        return str(json.loads(text) if text[0] == '"' else ast.literal_eval(text))
    except (ValueError, SyntaxError):
        return text[1:-1]
