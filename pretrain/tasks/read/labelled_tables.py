"""Tables with a class or a score for each text."""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pretrain.data.read.labelled import TEXTS
from pretrain.errors import UserError
from pretrain.tasks.read.columns import cell, quoted, text_and_label
from pretrain.tasks.read.examples import Examples, Splits
from pretrain.tasks.read.label_names import (
    Key,
    joined_cell,
    keys_for_model,
    keys_in,
    label_key,
    label_text,
    learned_labels,
    model_labels,
    twins,
)
from pretrain.tasks.read.scores import are_scores, decimal, read_scores
from pretrain.tasks.read.used_rows import used_rows
from pretrain.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

_TOTAL = re.compile(r"(grand )?(total|sum):?", re.IGNORECASE)
_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class LabelledTable:
    text_columns: tuple[str, ...]
    label_column: str
    classes: list[str] | None  # None for a score
    splits: Splits  # whose targets are numbers of classes, or scores


def read_labelled_table(settings: TaskSettings, trained: Sequence[str] = ()) -> LabelledTable:
    """`trained` has the classes of a model that is only scored."""
    files, first, was_asked = settings.files, settings.first, settings.task is not None
    texts, label = text_and_label(files[first], settings)
    read = {name: _read(path, texts, label, settings) for name, path in files.items()}
    labels, splits = read[first].targets, {}
    is_score = settings.task == "score" if was_asked else are_scores(files[first], label, labels, len(texts) == 2)
    classes = {} if is_score else model_labels(trained) or _classes(files[first], label, labels, was_asked)
    for name, examples in read.items():
        path, own = files[name], examples.targets
        targets = read_scores(path, own, was_asked) if is_score else _numbers(path, own, classes, bool(trained))
        splits[name] = Examples(examples.inputs, targets)
    if not trained and len(set(splits[first].targets)) == 1:
        raise UserError(
            f"every {label} in {files[first]} is {labels[0]!r}, so there is nothing to learn; see --label-column"
        )
    return LabelledTable(texts, label, list(classes.values()) or None, splits)


def _read(path: Path, columns: tuple[str, ...], label: str, settings: TaskSettings) -> Examples:
    inputs, labels, left_out, filled = [], [], 0, set[str]()
    is_whole = all if columns in TEXTS else any  # a premise needs its hypothesis, but a body needs no title
    for row in used_rows(path, (*columns, label), settings).values():
        if isinstance(given := row[label], list) and len(given) <= 1:  # as Doccano saves a class
            given = next(iter(given), None)
        texts, value = [cell(path, name, row[name]) for name in columns], label_text(path, label, given)
        filled.update(name for name, text in zip(columns, texts, strict=True) if text)
        # In SNLI and MNLI, a dash marks a pair that was given no agreed label.
        if is_whole(texts) and value and (label, value) != ("gold_label", "-"):
            inputs.append(texts)
            labels.append(value)
        else:
            left_out += any((*texts, value))
    if labels and _is_total(inputs[-1][0], labels):
        log.info("Total    the last row of %s is the sum of the others, and is left out", path)
        del inputs[-1], labels[-1]
    if filled and (empty := [name for name in columns if name not in filled]):
        raise UserError(f"{path}: the column {empty[0]!r} is empty: name the one with the text, with --text-column")
    if not labels:
        raise UserError(f"{path} has no examples with both a text and a {label}")
    if left_out:
        log.warning(
            "%s: left out %d of %d rows, which lack a text or a %s", path, left_out, left_out + len(labels), label
        )
    return Examples([*inputs], labels)


def _is_total(text: str, labels: list[str]) -> bool:
    if not _TOTAL.fullmatch(text):
        return False
    *others, last = (decimal(label) or 0.0 for label in labels)
    return bool(last) and math.isclose(sum(others), last, rel_tol=1e-3)


def _classes(path: Path, column: str, labels: list[str], was_asked: bool) -> dict[Key, str]:
    names, counts = learned_labels(path, labels), Counter[Key]()
    for label, count in Counter(labels).items():
        counts[label_key(label)] += count
    if len(names) > _MOST_CLASSES:
        raise UserError(f"{path} has {len(names):,} different values of {column}, too many: see --label-column")
    if not was_asked and (doubt := _doubt(names, counts)):
        raise UserError(f"{path}: the column {column!r} {doubt}")
    if lone := [names[key] for key, count in counts.items() if count == 1]:
        log.warning("%s: classes with only one example: %s", path, quoted(lone))
    return names


def _doubt(names: dict[Key, str], counts: Counter[Key]) -> str | None:
    """Why these may not be classes, and how to settle it."""
    values, rows = list(names.values()), counts.total()
    lists = [name for name in values if re.fullmatch(r"\[.*[\s,'\"].*\]|\[\d*\]", name)]
    if several := joined_cell(values) or lists:
        return (
            f"holds {several[0][:40]!r}: pass --task labels if that is several labels, or --task classes if it is one"
        )
    if len(names) > max(20, rows / 2):
        return (
            f"has {len(names):,} different values in {rows:,} examples, too many for classes: pass --task score, "
            "--task labels or another --label-column or, if they are classes, --task classes"
        )
    if pair := twins(names):
        return f"holds {pair}: pass --task classes if they are two classes, or else spell them alike"
    words = [key for key in counts if key[0] == math.inf]
    if words and sum(counts[key] for key in words) < rows / 2:
        return (
            f"holds mostly numbers, but also {names[words[0]][:40]!r}: "
            "correct or empty that cell or, if it is a class, pass --task classes"
        )
    if [key[0] for key in names][:4] == [-1, 0, 1, 2]:
        return (
            "holds -1 beside 0, 1 and 2, as the hub marks a row with no label: "
            "remove or empty those cells or, if -1 is a class, pass --task classes"
        )
    return None


def _numbers(path: Path, labels: list[str], classes: dict[Key, str], of_model: bool) -> list[int]:
    numbers = {key: number for number, key in enumerate(classes)}
    keys = (keys_for_model if of_model else keys_in)(labels, classes)
    for label, key in keys.items():
        if key not in numbers:
            hint = "; GLUE's test splits hide their labels, so use the validation split" if label == "-1" else ""
            known = f"{'the model' if of_model else '--train'} ({quoted(classes.values())})"
            raise UserError(f"{path} has the class {label[:40]!r}, which is not among those of {known}{hint}")
    return [numbers[keys[label]] for label in labels]
