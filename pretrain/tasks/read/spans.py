"""Texts with spans of characters, as annotation tools save them, turned into words with BIO tags."""

import logging
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pretrain.data import column_key
from pretrain.data.arrays import Ints
from pretrain.errors import UserError
from pretrain.tasks.read import columns
from pretrain.tasks.read.conll import Sentence
from pretrain.tasks.read.label_names import label_text
from pretrain.tasks.read.tag_spelling import OUTSIDE
from pretrain.tasks.read.used_rows import used_rows
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.words import word_offsets

log = logging.getLogger(__name__)

_COLUMNS = ("spans", "ents", "entities", "label", "labels")
_TEXTS = ("text", "data", "sentence", "content")  # some releases of Doccano call it data
_KEYS = (  # of a span's start, end and label
    ("start", "start_offset", "startoffset", "start_char", "begin"),
    ("end", "end_offset", "endoffset", "end_char"),
    ("label", "labels", "type", "entity_group", "entity", "tag"),
)
_WIDENED, _OVERLAPS, _MISPLACED = (
    "cut a word, and are widened to whole words",
    "overlap a longer span, and are left out",
    "do not fit the text at their offsets, and are left out",
)


class _Span(NamedTuple):
    start: int
    end: int
    label: Any
    quoted: str = ""  # its text, where the file repeats that


def span_column(path: Path, settings: TaskSettings) -> str | None:
    """The column that holds spans, if there is one."""
    head = []
    with suppress(UserError):  # it is no table
        head = columns.first_rows(path, settings)
    names = [column_key(settings.label_column)] if settings.label_column else columns.names_in(head)
    found = _with_spans(head, names)
    if len(found) > 1:
        raise columns.unclear(path, names, f"say which of {columns.quoted(found)} holds the spans, with --label-column")
    if found:
        return found[0]
    # The first rows may have no entities, or the file may have none.
    usual = names if settings.label_column else _COLUMNS
    empty = [name for name in usual if head and all(row.get(name) in ([], "[]") for row in head)]
    later = (_with_spans([row], empty) for row in (columns.rows(path, (), settings) if empty else ()))
    return next(chain(chain.from_iterable(later), (name for name in empty if name in _COLUMNS[:3])), None)


def _with_spans(rows: Sequence[columns.Row], names: Sequence[str]) -> list[str]:
    found = [name for name in names if any(any(map(_span, columns.items(row.get(name)))) for row in rows)]
    return [name for name in found if name in _COLUMNS] or found


def read_spans(path: Path, column: str, settings: TaskSettings) -> tuple[list[Sentence], int]:
    """Also how many spans do not begin and end where words do."""
    name, sentences, total = _text_column(path, column, settings), [], 0
    counts, examples = Counter[str](), dict[str, str]()
    for number, row in used_rows(path, (name, column), settings).items():
        text, items = columns.text_as_written(path, name, row[name]), columns.items(row[column])
        spans = [span for span in map(_span, items) if span]
        if len(spans) < len(items):
            raise UserError(
                f"{path}, row {number}: {column} holds {str(row[column])[:60]}, but each span needs a whole number "
                "as its start and its end, and a label"
            )
        total += len(spans)
        words = word_offsets(text)
        tags = [OUTSIDE] * len(words)
        for span in sorted(set(_placed(text, words, spans)), key=lambda span: (span.start - span.end, span)):
            if problem := _mark(tags, words, text, span, label_text(path, column, span.label)):
                counts[problem] += 1
                examples.setdefault(problem, f"{span.quoted or text[span.start : span.end]!r:.40} in row {number}")
        if len(words):
            sentences.append(Sentence([text[a:b] for a, b in words.tolist()], tags, [number] * len(tags), text))
    found = [f"{counts[each]:,} of {total:,} spans {each}, such as {examples[each]}" for each in counts]
    if counts[_WIDENED] + counts[_MISPLACED] > max(2, total / 2):
        raise UserError(
            f"{path}: {'; '.join(found)}. A span's start and end must count the text's characters from 0, and its end "
            "is that after its last character"
        )
    for line in found:
        log.warning("%s: %s", path, line)
    if bare := sum(set(each.tags) == {OUTSIDE} for each in sentences):
        advice = "so they count as having no entity: remove any that have not been annotated yet"
        level = logging.WARNING if bare > len(sentences) / 2 else logging.INFO
        log.log(level, "%d of the %d texts of %s have no span, %s", bare, len(sentences), path, advice)
    return sentences, counts.total()


def _text_column(path: Path, spans: str, settings: TaskSettings) -> str:
    if settings.text_column:
        return column_key(settings.text_column[0])
    head = columns.first_rows(path, settings)
    present = columns.names_in(head)
    texts = [name for name in present if name != spans and any(isinstance(row.get(name), str) for row in head)]
    prose = [name for name in texts if sum(" " in str(row.get(name)) for row in head) > len(head) / 2]
    if name := next((name for name in _TEXTS if name in texts), prose[0] if len(prose) == 1 else None):
        return name
    raise columns.unclear(path, present, "say which holds the text, with --text-column")


def _span(item: Any) -> _Span | None:
    """From [start, end, label], or from an object with such keys."""
    quoted = None
    if isinstance(item, dict):
        own = {column_key(str(name)): value for name, value in item.items()}
        item, quoted = [next((own[name] for name in names if name in own), None) for names in _KEYS], own.get("text")
    if not isinstance(item, list | tuple) or len(item) < 3:
        return None
    start, end = (columns.number(each) if isinstance(each, str) else each for each in item[:2])
    label = item[2]
    label = label[0] if isinstance(label, list) and label else label
    ends = [int(each) for each in (start, end) if isinstance(each, int | float) and each % 1 == 0 and abs(each) < 2**62]
    if not (len(ends) == 2 and type(label) in (str, int) and str(label).strip()):
        return None
    return _Span(ends[0], ends[1], str(label), quoted if isinstance(quoted, str) else "")


def _placed(text: str, words: Ints, spans: Sequence[_Span]) -> list[_Span]:
    """With offsets in the text's own characters. Browsers count an emoji twice, and some tools count CRLF once.

    Others count a byte-order mark, which only the spans' quoted texts can show.
    """

    def fitting(spans: list[_Span]) -> int:
        return sum(_fits(text, span) and not _touched(words, span)[2] for span in spans)

    def readings() -> Iterator[list[_Span]]:
        yield list(spans)
        if all(span.quoted for span in spans):
            yield [span._replace(start=span.start - 1, end=span.end - 1) for span in spans]
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        for sizes in (1 + (codes > 0xFFFF), codes != ord("\r")):
            if (sizes != 1).any():
                counted = np.cumsum(sizes)
                starts = np.searchsorted(counted, [span.start for span in spans], "right").tolist()
                ends = (np.searchsorted(counted, [span.end for span in spans]) + 1).tolist()
                yield [span._replace(start=a, end=b) for span, a, b in zip(spans, starts, ends, strict=True)]

    return max(readings(), key=fitting) if spans else []


def _fits(text: str, span: _Span) -> bool:
    own = text[span.start : span.end].split()
    return (
        0 <= span.start < span.end <= len(text) and bool(own) and span.quoted.replace("\\n", " ").split() in ([], own)
    )


def _mark(tags: list[str], words: Ints, text: str, span: _Span, label: str) -> str | None:
    """Tags the words that the span touches. Returns what is wrong with it, if anything."""
    if not _fits(text, span):
        return _MISPLACED
    first, end, cuts = _touched(words, span)
    if set(tags[first:end]) != {OUTSIDE}:
        return _OVERLAPS
    tags[first:end] = [f"B-{label}", *[f"I-{label}"] * (end - first - 1)]
    return _WIDENED if cuts else None


def _touched(words: Ints, span: _Span) -> tuple[int, int, bool]:
    """The first word and the end of those that the span touches, and whether it cuts one."""
    first, end = bisect_right(words[:, 1], span.start), bisect_left(words[:, 0], span.end)
    return first, end, first < end and bool(words[first, 0] < span.start or words[end - 1, 1] > span.end)
