"""Labelled data that is no plain table, as the rows of one: folders, fastText's lines, Label Studio and spaCy.

Labels go into `label`, and spans of characters into `spans`.
"""

import functools
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from pretrain.data import column_key
from pretrain.data.read.annotated import FASTTEXT_LABEL, is_fasttext
from pretrain.data.read.delimited import Row
from pretrain.data.read.formats import COLUMNAR, HEAD, JSON, named_format
from pretrain.data.read.labelled import LABEL_LISTS, LABELS
from pretrain.data.read.streams import format_suffix, open_text
from pretrain.data.read.tables import json_values
from pretrain.data.read.text_files import files_in, is_visible, whole_text
from pretrain.errors import UserError

log = logging.getLogger(__name__)

_OF_LABELS = {*LABELS, *LABEL_LISTS, "spans", "ents", "entities"}
_SPLITS = {"train", "training", "test", "testing", "dev", "val", "valid", "validation"}
_UNLABELLED = ("unsup", "unlabeled", "unlabelled")  # the first is in the IMDb reviews
_BRAT_SPAN = re.compile(r"T\S*\t(\S+) (\d+ \d+(?:;\d+ \d+)*)\t?(.*)")


def is_converted(path: Path, encoding: str) -> bool:
    """Whether `converted_rows` reads this, though it is not JSON."""
    return path.is_dir() or format_suffix(path) == ".ann" or _has_fasttext_lines(path, encoding)


def converted_rows(path: Path, encoding: str) -> Iterator[Row] | None:
    """None for a plain table."""
    if path.is_dir():
        notes = [each for each in files_in(path) if each.suffix.lower() == ".ann"]
        _refuse_splits(path)
        return (_brat(each, encoding) for each in notes) if notes else _class_folders(path, encoding)
    if format_suffix(path) == ".ann":
        return iter([_brat(path, encoding)])
    if named_format(path) in JSON:
        return _from_json(path, encoding)
    return _fasttext(path, encoding) if _has_fasttext_lines(path, encoding) else None


def _refuse_splits(folder: Path) -> None:
    splits = sorted(each for each in folder.iterdir() if each.is_dir() and each.name.casefold() in _SPLITS)
    if len(splits) > 1:
        raise UserError(f"{folder} holds the splits {splits[0].name} and {splits[1].name}: give each its own flag")


def _class_folders(folder: Path, encoding: str) -> Iterator[Row]:
    inner = (each for each in sorted(folder.iterdir()) if each.is_dir() and is_visible(each))
    if not (classes := [each for each in inner if each.name.casefold() not in _UNLABELLED]):
        raise UserError(
            f"{folder} is a folder, but has neither a folder for each class, nor BRAT's .ann files, nor BEIR's "
            "corpus.jsonl: name the file that holds the examples"
        )
    return ({"text": whole_text(path, encoding), "label": own.name} for own in classes for path in files_in(own))


def _brat(path: Path, encoding: str) -> Row:
    """Each part of a span with gaps is a span. Relations, events and notes are left out."""
    source = next(filter(Path.is_file, (path.with_suffix(".txt"), path.with_suffix(".TXT"))), None)
    if source is None:
        raise UserError(f"{path} has BRAT's annotations, but their text, {path.stem}.txt, is not beside it")
    spans = []
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if not line.startswith("T"):
                continue
            if not (found := _BRAT_SPAN.match(line)):
                raise UserError(f"{path}, line {number} is not like BRAT's spans: T1, a tab, PER 0 3, a tab, the text")
            parts = [tuple(map(int, part.split())) for part in found[2].split(";")]
            quoted = found[3] if len(parts) == 1 else None
            spans += [{"start": start, "end": end, "label": found[1], "text": quoted} for start, end in parts]
    return {"text": whole_text(source, encoding, exact=True), "spans": spans}


def _has_fasttext_lines(path: Path, encoding: str) -> bool:
    """A table may spell its labels in the same way."""
    if named_format(path) in (*JSON, *COLUMNAR) or format_suffix(path) == ".xlsx":
        return False
    with open_text(path, encoding) as file:
        start = file.read(HEAD).lstrip()
    first = start.partition("\n")[0]
    has_header = "__label__" not in first and re.search(r"\t|[,;|]\S", first)
    return is_fasttext(start) and not (has_header or re.match(r"__label__[^\s,;|]+[,;|]\S", first))


def _fasttext(path: Path, encoding: str) -> Iterator[Row]:
    def rows() -> Iterator[Row]:
        with open_text(path, encoding) as file:
            for line in filter(str.strip, file):
                labels = [found[0].split()[0].removeprefix("__label__") for found in FASTTEXT_LABEL.finditer(line)]
                yield {"text": FASTTEXT_LABEL.sub("", line).strip(), "label": labels}

    return _singles(list(rows()), ["label"])


def _singles(rows: list[Row], names: Iterable[str]) -> Iterator[Row]:
    """A column in which no list has two labels holds classes."""
    for name in names:
        if all(len(row.get(name) or ()) <= 1 for row in rows):
            for row in rows:
                row[name] = next(iter(row.get(name) or ()), None)
    return iter(rows)


def _from_json(path: Path, encoding: str) -> Iterator[Row] | None:
    values = (value for _, value in json_values(path, encoding) if value)
    first = next(values, None)
    own = first if isinstance(first, dict) else {}
    try:
        if isinstance(own.get("data"), dict) and own.keys() & {"annotations", "completions"}:
            return _label_studio(path, list(chain([first], values)))
        if _is_spacy_pair(first):
            return _spacy_pairs(chain([first], values))
        if isinstance(own.get("annotations"), list) and any(map(_is_spacy_pair, own["annotations"])):
            return _spacy_pairs(own["annotations"])
        if isinstance(own.get("paragraphs"), list) and any("sentences" in each for each in own["paragraphs"][:1]):
            return iter([_spacy_sentence(each) for document in chain([own], values) for each in _sentences(document)])
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else "has another layout"
        raise UserError(
            f"{path} begins as Label Studio's or spaCy's files do, but one of its examples {cause}"
        ) from None
    return None


def _label_studio(path: Path, tasks: list[Any]) -> Iterator[Row]:
    """Of several annotations, the ground truth counts, or else the last. A model's `predictions` never do.

    A field of the imported data that is named as a label is renamed, so that it cannot pass for the annotators' work.
    """
    rows, questions = [], dict[str, None]()
    for task in tasks:
        data = {column_key(name): value for name, value in task["data"].items()}
        if done := [each for each in task.get("annotations") or task.get("completions") or () if not _is_void(each)]:
            spans, choices = _results(max(reversed(done), key=lambda each: bool(each.get("ground_truth")))["result"])
            rows.append(({f"data_{name}" if name in _OF_LABELS else name: data[name] for name in data}, spans, choices))
            questions |= dict.fromkeys(choices)
    has_spans = any(spans for _, spans, _ in rows)
    if not (has_spans or questions):
        raise UserError(f"no task in {path} has an annotation with spans, choices, a taxonomy, a rating or a number")
    if len(rows) < len(tasks):
        _say_once(f"Skipped  {len(tasks) - len(rows):,} of the {len(tasks):,} tasks of {path} have no annotation")
    names = {name: name if len(questions) > 1 else "label" for name in questions}
    whole = [
        data | ({"spans": spans} if has_spans else {}) | {names[name]: choices.get(name) for name in names}
        for data, spans, choices in rows
    ]
    return _singles(whole, names.values())


def _results(results: Iterable[Any]) -> tuple[list[Any], dict[str, list[Any]]]:
    """An annotation's spans, and its labels of the whole text under the name of their question."""
    spans, choices = [], {}
    for result in results:
        value, name = result.get("value") or {}, column_key(result.get("from_name") or "label")
        if "start" in value:
            spans += [value] * bool(value.get("labels"))
        elif "choices" in value or "taxonomy" in value:
            choices[name] = value.get("choices") or [" > ".join(levels) for levels in value.get("taxonomy", ())]
        elif "rating" in value or "number" in value:
            choices[name] = [value.get("rating", value.get("number"))]
    return spans, choices


@functools.cache
def _say_once(message: str) -> None:
    """A file is read several times."""
    log.info("%s", message)


def _is_void(annotation: Any) -> bool:
    return bool(annotation.get("was_cancelled") or annotation.get("last_action") == "rejected")


def _is_spacy_pair(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, dict]


def _spacy_pairs(pairs: Iterable[Any]) -> Iterator[Row]:
    """Each is a text with its `entities`, or with the `cats` that give each label a 0 or a 1."""
    rows = []
    for text, notes in filter(None, pairs):
        labels = {"label": [name for name, value in notes["cats"].items() if value > 0.5]} if notes.get("cats") else {}
        rows.append({"text": text} | labels | ({"spans": notes["entities"]} if "entities" in notes else {}))
    return _singles(rows, ["label"] * any("label" in row for row in rows))


def _sentences(document: Any) -> Iterator[Any]:
    return (sentence for paragraph in document["paragraphs"] for sentence in paragraph["sentences"])


def _spacy_sentence(sentence: Any) -> Row:
    """Of spaCy 2's training files, in which a dash marks a word whose tag is not known."""
    tags = [token["ner"] for token in sentence["tokens"]]
    words = [token["orth"] for token in sentence["tokens"]]
    return {"tokens": words, "ner_tags": tags, "answer": "ignore" if "-" in tags else "accept"}
