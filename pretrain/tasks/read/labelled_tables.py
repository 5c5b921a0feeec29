"""Tables with a class or a score for each text, and what their labels mean."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pretrain.errors import UserError
from pretrain.tasks.read.columns import cell, quoted, text_and_label
from pretrain.tasks.read.examples import Examples, Splits
from pretrain.tasks.read.used_rows import used_rows
from pretrain.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

SEPARATORS = "|;,"  # between several labels in one cell; the first that occurs is the one
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class LabelledTable:
    text_columns: tuple[str, ...]
    label_column: str
    classes: list[str] | None  # None for a score
    splits: Splits  # whose targets are numbers of classes, or scores


def read_labelled_table(settings: TaskSettings) -> LabelledTable:
    files = settings.files
    texts, label = text_and_label(files["train"], settings)
    read = {name: _read(path, texts, label, settings) for name, path in files.items()}
    labels, classes, splits = read["train"].targets, None, {}
    if (settings.task or _guess_task(label, labels)) != "score":
        classes = _classes(files["train"], label, labels, was_asked=settings.task is not None)
    for name, examples in read.items():
        targets = (
            _numbers(files[name], examples.targets, classes) if classes else _scores(files[name], examples.targets)
        )
        splits[name] = Examples(examples.inputs, targets)
    if len(set(splits["train"].targets)) == 1:
        raise UserError(f"every {label} in {files['train']} is {labels[0]!r}, so there is nothing to learn")
    return LabelledTable(texts, label, classes, splits)


def _read(path: Path, columns: tuple[str, ...], label: str, settings: TaskSettings) -> Examples:
    kept, left_out = [], 0
    for row in used_rows(path, (*columns, label), settings).values():
        *texts, value = cells = [cell(path, name, row.get(name)) for name in (*columns, label)]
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
    if halves := [cells for cells in kept if not all(cells)]:  # a row of totals is one
        log.warning("%s: %d of the pairs lack one of their texts, such as %.80r", path, len(halves), halves[0])
    return Examples([cells[:-1] for cells in kept], labels)


def _guess_task(column: str, labels: list[str]) -> str:
    # A decimal comma or a stray word must be refused as a bad score, and not give hundreds of classes.
    numbers = [float(each) for label in labels if _NUMBER.fullmatch(each := label.replace(",", "."))]
    is_score = len(numbers) > len(labels) / 2 and (column == "score" or not all(map(float.is_integer, numbers)))
    return "score" if is_score else "classes"


def _scores(path: Path, labels: list[str]) -> list[float]:
    for label in labels:
        if not (_NUMBER.fullmatch(label) and math.isfinite(float(label))):
            raise UserError(
                f"{path}: the score {label[:40]!r} is not a number like 3.5; for classes, pass --task classes"
            )
    return [float(label) for label in labels]


def label_key(label: str) -> tuple[float, str]:
    """1, 1.0 and "1" are one class, as are Yes and yes, and the two ways to store an accent. Numbers sort by value."""
    return (
        (float(label), "") if _NUMBER.fullmatch(label) else (math.inf, unicodedata.normalize("NFC", label).casefold())
    )


def spellings(labels: Iterable[str]) -> dict[tuple[float, str], str]:
    """The different labels, sorted by their keys. Each is spelled as at its first use, but 1.0 becomes 1."""
    first = {label_key(label): label for label in reversed(dict.fromkeys(labels))}
    return {key: f"{key[0]:.0f}" if key[0].is_integer() else first[key] for key in sorted(first)}


def _classes(path: Path, column: str, labels: list[str], was_asked: bool) -> list[str]:
    names = spellings(labels)
    if len(names) > _MOST_CLASSES or (len(names) > max(20, len(labels) / 2) and not was_asked):
        raise UserError(
            f"{path} has {len(names):,} different values of {column} in {len(labels):,} examples, too many for "
            "classes: pass --task score or --task labels, or another --label-column"
        )
    counts = Counter(map(label_key, labels))
    words = [key for key in counts if key[0] == math.inf]
    if words and sum(counts[key] for key in words) < len(labels) / 2 and not was_asked:
        raise UserError(
            f"{path}: most values of {column} are numbers, but one is {names[words[0]][:40]!r}: "
            "correct or empty that cell or, if it is a class, pass --task classes"
        )
    # A row of totals or a typing error would otherwise pass for a class.
    if lone := [names[key] for key, count in counts.items() if count == 1]:
        log.warning("%s: classes with only one example: %s", path, quoted(lone))
    for name in names.values():
        if len(parts := re.split(f"[{SEPARATORS}]", name)) > 1 and (
            name.startswith("[") or all(label_key(part.strip()) in names for part in parts)
        ):
            log.warning("%s: %r is taken for one class; if it is several labels, pass --task labels", path, name[:40])
            break
    return list(names.values())


def _numbers(path: Path, labels: list[str], classes: list[str]) -> list[int]:
    by_key, numbers = {label_key(name): number for number, name in enumerate(classes)}, {}
    for label in dict.fromkeys(labels):
        if label_key(label) not in by_key:
            hint = "; GLUE's test splits hide their labels, so use the validation split" if label == "-1" else ""
            known = quoted(classes)
            raise UserError(f"{path} has the class {label[:40]!r}, which is not among those of --train ({known}){hint}")
        numbers[label] = by_key[label_key(label)]
    return [numbers[label] for label in labels]
