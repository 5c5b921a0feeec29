"""Labelled examples from users' tables: which columns they are in, and what their labels mean."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretrain.config.commands import FinetuneSettings
from pretrain.data import column_key, read_table
from pretrain.data.streams import format_suffix, open_text
from pretrain.errors import UserError

log = logging.getLogger(__name__)

# The names in GLUE's own files and on the hub. The first that a table has is taken.
_TEXTS = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("#1 string", "#2 string"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence_a", "sentence_b"),
    ("text", "text_pair"),
    ("sentence",),
    ("text",),
)
_LABELS = ("gold_label", "label", "labels", "is_duplicate", "quality", "score", "class", "target")
_IDS = ("", "id", "idx", "index", "unnamed: 0")
_COLA = ("source", "label", "mark", "sentence")  # its files have no header
_COLA_ROW = re.compile(r"[a-z][\w-]*\t[01]\t[*?]*\t[^\t]+")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Examples:
    texts: list[list[str]]  # [1 or 2][examples]
    targets: NDArray[Any]  # [examples]: numbers of classes, or scores


@dataclass(frozen=True)
class Task:
    text_columns: tuple[str, ...]
    label_column: str
    classes: list[str] | None  # None for a score
    train: Examples
    test: Examples


def read_task(settings: FinetuneSettings) -> Task:
    paths = settings.train.expanduser(), settings.test.expanduser()
    texts, label = _columns(paths[0], settings)
    (train_texts, train_labels), (test_texts, test_labels) = (_read(p, texts, label, settings.encoding) for p in paths)
    classes = None
    if (settings.task or _guess_task(label, train_labels)) == "score":
        train, test = _scores(paths[0], train_labels), _scores(paths[1], test_labels)
    else:
        classes = _classes(paths[0], label, train_labels, was_asked=settings.task is not None)
        train, test = _numbers(paths[0], train_labels, classes), _numbers(paths[1], test_labels, classes)
    if not np.ptp(train):
        raise UserError(f"every {label} in {paths[0]} is {train_labels[0]!r}, so there is nothing to learn")
    return Task(texts, label, classes, Examples(train_texts, train), Examples(test_texts, test))


def _columns(path: Path, settings: FinetuneSettings) -> tuple[tuple[str, ...], str]:
    texts, label = tuple(map(column_key, settings.text_column)), column_key(settings.label_column or "")
    if not (texts and label):
        present = list(dict.fromkeys(chain.from_iterable(islice(_rows(path, (), settings.encoding), 100))))
        if not present:
            raise UserError(f"{path} has no examples")
        listed = f"{path} has the columns {', '.join(repr(name[:40]) for name in present[:20])}"
        free = [name for name in present if name not in (*_IDS, *texts, label)]
        label = label or next((name for name in _LABELS if name in free), "")
        free = [name for name in free if name != label]
        texts = texts or next((names for names in _TEXTS if set(names) <= set(free)), ())
        free = [name for name in free if name not in texts]
        if len(free) == 1 and bool(texts) != bool(label):  # one column is left, and one part to fill
            texts, label = texts or (free[0],), label or free[0]
        if not label:
            raise UserError(f"{listed}: say which holds the label, with --label-column")
        if not texts:
            raise UserError(f"{listed}: say which one or two hold the text, with --text-column")
    if label in texts:
        raise UserError(f"the column {label!r} cannot be both --text-column and --label-column")
    return texts, label


def _rows(path: Path, columns: Sequence[str], encoding: str) -> Iterator[dict[str, Any]]:
    if format_suffix(path) == ".tsv" and set(columns) <= set(_COLA):
        with open_text(path, encoding) as file:
            lines = (line.rstrip("\n") for line in file if line.strip())
            if _COLA_ROW.fullmatch(first := next(lines, "")):
                yield from (dict(zip(_COLA, line.split("\t", 3), strict=False)) for line in chain([first], lines))
                return
    yield from read_table(path, columns, encoding, flag="--text-column or --label-column")


def _read(path: Path, columns: tuple[str, ...], label: str, encoding: str) -> tuple[list[list[str]], list[str]]:
    kept, left_out = [], 0
    for row in _rows(path, (*columns, label), encoding):
        *texts, value = cells = [_cell(path, name, row.get(name)) for name in (*columns, label)]
        # In SNLI and MNLI, a dash marks a pair that was given no agreed label.
        if any(texts) and value and (label, value) != ("gold_label", "-"):
            kept.append(cells)
        else:
            left_out += any(cells)
    if not kept:
        raise UserError(f"{path} has no examples with both a text and a {label}")
    if left_out:
        log.warning(
            "%s: left out %d of %d rows, which lack a text or a %s", path, left_out, left_out + len(kept), label
        )
    *by_column, labels = map(list, zip(*kept, strict=True))
    for name, values in zip(columns, by_column, strict=True):
        if not any(values):
            raise UserError(f"{path}: the column {name!r} is empty: name the one with the text, with --text-column")
    return by_column, labels


def _cell(path: Path, column: str, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{path}: {column} holds {str(value)[:40]}, not a single text or number")
    return "" if value is None or value != value else str(value).strip()  # NaN is how pandas saves an empty cell


def _guess_task(column: str, labels: list[str]) -> str:
    # A decimal comma or a stray word must lead to a score's refusal, not to hundreds of classes.
    numbers = [float(each) for label in labels if _NUMBER.fullmatch(each := label.replace(",", "."))]
    is_score = len(numbers) > len(labels) / 2 and (column == "score" or not all(map(float.is_integer, numbers)))
    return "score" if is_score else "classes"


def _scores(path: Path, labels: list[str]) -> NDArray[Any]:
    for label in labels:
        if not (_NUMBER.fullmatch(label) and math.isfinite(float(label))):
            raise UserError(
                f"{path}: the score {label[:40]!r} is not a number like 3.5; for classes, pass --task classes"
            )
    return np.array([float(label) for label in labels])


def _key(label: str) -> tuple[float, str]:
    """1, 1.0 and "1" are one class, as are Yes and yes. Numbers sort by value."""
    return (float(label), "") if _NUMBER.fullmatch(label) else (math.inf, label.casefold())


def _classes(path: Path, column: str, labels: list[str], was_asked: bool) -> list[str]:
    names = {_key(label): label for label in reversed(dict.fromkeys(labels))}
    if len(names) > _MOST_CLASSES or (len(names) > max(20, len(labels) / 2) and not was_asked):
        raise UserError(
            f"{path} has {len(names):,} different values of {column} in {len(labels):,} examples, too many for "
            "classes: pass --task score, or another --label-column"
        )
    counts = Counter(map(_key, labels))
    words = [key for key in counts if key[0] == math.inf]
    if words and sum(counts[key] for key in words) < len(labels) / 2 and not was_asked:
        raise UserError(
            f"{path}: most values of {column} are numbers, but one is {names[words[0]][:40]!r}: "
            "correct or empty that cell or, if it is a class, pass --task classes"
        )
    # A row of totals or a typing error would otherwise pass for a class.
    if lone := [names[key][:40] for key, count in counts.items() if count == 1]:
        log.warning("%s: classes with only one example: %s", path, ", ".join(map(repr, lone[:10])))
    return [f"{key[0]:.0f}" if key[0].is_integer() else names[key] for key in sorted(names)]


def _numbers(path: Path, labels: list[str], classes: list[str]) -> NDArray[Any]:
    by_key = {_key(name): number for number, name in enumerate(classes)}
    numbers = {label: by_key.get(_key(label)) for label in dict.fromkeys(labels)}
    for label, number in numbers.items():
        if number is None:
            hint = "; GLUE's test splits hide their labels, so use the validation split" if label == "-1" else ""
            known = ", ".join(repr(name[:40]) for name in classes[:10])
            raise UserError(f"{path} has the class {label[:40]!r}, which is not among those of --train ({known}){hint}")
    return np.array([numbers[label] for label in labels], dtype=np.int64)
