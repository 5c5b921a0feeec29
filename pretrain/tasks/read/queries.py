"""Queries and the passages that answer them, from tables of pairs or triplets, SQuAD's JSON or a BEIR folder."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.data import column_key
from pretrain.data.read.labelled import LABELS, holds_squad, squad_paragraphs
from pretrain.errors import UserError
from pretrain.tasks.read import columns
from pretrain.tasks.read.beir import Collections, Judged, is_beir, titled_text
from pretrain.tasks.read.examples import Examples, Splits
from pretrain.tasks.read.scores import decimal
from pretrain.tasks.read.used_rows import used_rows
from pretrain.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

_QUERIES = ("query", "question", "anchor")
_PASSAGES = (
    *("passage", "positive", "pos", "positives", "positive_passage", "positive_passages", "positive_ctxs", "pos_text"),
    *("positive_text", "positive_document", "pos_doc", "context", "document", "paragraph", "answer"),
)
# Such as neg, negative_2, hard_negatives or negative_ctxs, but not negative_ids, neg_score or negative_source.
_NEGATIVE = re.compile(
    r"(.*[\W_])?((hard)?neg(ative)?s?|irrelevant|non.?relevant|distractors?)[\W_\d]*"
    r"((passage|text|doc|document|ctx|context|content|paragraph|sentence|answer|response|example|sample)s?[\W_\d]*)*"
)
_GRADES = ("relevance", "relevant", "is_relevant", "relevance_score", "label", "labels")
_PERHAPS_GRADES = ("rel", "grade", "score")  # or else relations, school years, votes or a model's similarities
_ID_NAME = re.compile(r"(.*[\W_]|q|p|doc)?ids?")
_ID = re.compile(r"[A-Za-z_-]*\d[\w.#-]*", re.ASCII)
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}

Judgement = tuple[str, str, float]  # a query, a passage and its relevance. Either text may be empty


class _Columns(NamedTuple):
    query: str
    passage: str
    grade: str | None
    negatives: list[str]

    def __str__(self) -> str:
        graded = f", as relevant as {self.grade} says" if self.grade else ""
        negatives = f", and not {', '.join(self.negatives)}" if self.negatives else ""
        return f"{self.query} -> {self.passage}{graded}{negatives}"


def has_queries(path: Path, settings: TaskSettings) -> bool:
    """Whether a file is one of queries and passages, and has nothing that could be a class."""
    if settings.label_column or settings.text_column:
        return False
    head = columns.first_rows(path, settings)
    names = set(columns.names_in(head))
    is_pairs = names & set(_QUERIES) and names & set(_PASSAGES) and not names & {*LABELS, "text"}
    return bool(is_pairs) or holds_squad(head)


def read_queries(settings: TaskSettings) -> tuple[Splits, str]:
    """An example's target is a list of passages' numbers with their relevance. Also says how the first file is read."""
    splits, layouts, collections = {}, [], Collections(settings)
    for name, path in settings.files.items():
        if path.is_dir() or is_beir(path, settings):
            qrels, judged, passages, themselves = collections.read(path, name)
            splits[name], layout = (
                replace(_examples(qrels, judged, passages), themselves=themselves),
                "a BEIR collection",
            )
        elif holds_squad(head := columns.first_rows(path, settings)):
            splits[name], layout = _numbered(path, _from_squad(path, settings)), "question -> context"
        else:
            names = _columns(path, head, settings)
            splits[name], layout = _numbered(path, _from_table(path, names, settings)), str(names)
        layouts.append(layout)
    return splits, layouts[0]


def is_squad(path: Path, settings: TaskSettings) -> bool:
    return not path.is_dir() and holds_squad(columns.first_rows(path, settings))


def _columns(path: Path, head: Sequence[columns.Row], settings: TaskSettings) -> _Columns:
    present, texts = columns.names_in(head), [column_key(name) for name in settings.text_column]
    given = column_key(settings.label_column or "")
    grade = given or next((n for n in (*_GRADES, *_PERHAPS_GRADES) if n in present and n not in texts), None)
    named = [n for n in present if _NEGATIVE.fullmatch(n) and n not in (*texts, grade)]
    numbers = {n: set(map(_as_grade, _cells(head, n))) for n in named}  # None stands for text
    marks = [n for n in named if numbers[n] and numbers[n] <= {0, 1}]
    negatives = [n for n in named if None in numbers[n] or not numbers[n]]
    if settings.no_header and len(present) == 3 and texts == ["1", "2"] and not grade:  # as MS MARCO's triples are
        grades = {_as_grade(cell) for cell in _cells(head, "3")}
        if 0 in grades and grades <= {*range(6)}:
            grade = "3"
        elif None in grades and not _holds_ids(head, "3"):
            negatives = ["3"]
    if not texts:
        free = [name for name in present if name not in (*columns.IDS, grade, *negatives)]
        query, passage = (next((name for name in names if name in free), "") for names in (_QUERIES, _PASSAGES))
        if not (query or passage):
            columns.refuse_if_headless(path, head, settings)
        if len(free) == 2 and not (query and passage):  # the query comes first, unless a name says otherwise
            query, passage = free[::-1] if free[1] == query or free[0] == passage else free
            if not (settings.no_header or {query, passage} & {*_QUERIES, *_PASSAGES, "sentence1", "text"}):
                query = ""  # these may be an example in place of a header
        texts = [name for name in (query, passage) if name]
    if len(set(texts)) != 2:
        raise columns.unclear(
            path, present, "name those of the query and its passage, with --text-column QUERY PASSAGE"
        )
    if ids := next((n for n in texts if _ID_NAME.fullmatch(n) or (n == texts[1] and _holds_ids(head, n))), None):
        raise UserError(
            f"{path}: the column {ids!r} holds ids, and not texts: give a table of the texts themselves, "
            "or a BEIR folder, which has corpus.jsonl, queries.jsonl and qrels/"
        )
    label_flag = "--task search " * (not settings.task) + "--label-column"
    if marks and not grade:
        raise UserError(
            f"{path}: the column {marks[0]!r} marks rows, and holds no passages: give a column named relevance, with "
            f"0 for those rows and 1 for the others or, if every row's passage is relevant, pass {label_flag} none"
        )
    guessed = _cells(head, grade) if grade in _PERHAPS_GRADES and not given else []
    if odd := next((each for each in guessed if _as_grade(each) not in range(11)), None):
        raise UserError(
            f"{path}: the column {grade!r} holds {odd[:40]!r}, which may not be a grade: if it is, and 0 means "
            f"irrelevant, pass {label_flag} {grade}; if every row's passage is relevant, pass {label_flag} none"
        )
    return _Columns(texts[0], texts[1], None if grade == "none" else grade, negatives)


def _holds_ids(head: Sequence[columns.Row], name: str) -> bool:
    """A column that is named as text may hold codes, but not bare numbers. The first cell may be a header."""
    is_id = str.isdigit if name in _PASSAGES else _ID.fullmatch
    return bool(cells := _cells(head, name)[1:]) and all(map(is_id, cells))


def _cells(head: Sequence[columns.Row], name: str) -> list[str]:
    """Those that are filled, with lists taken apart."""
    values = (each for row in head for each in _listed(row.get(name)) if each is not None and each == each)
    return [text for each in values if (text := str(each).strip())]


def _listed(value: Any) -> list[Any]:
    return value or [""] if isinstance(value, list) else [value]


def _from_table(path: Path, names: _Columns, settings: TaskSettings) -> Iterator[Judgement]:
    wanted = [names.query, names.passage, *filter(None, [names.grade]), *names.negatives]
    for place, row in used_rows(path, wanted, settings).items():
        query = columns.cell(path, names.query, row[names.query])
        for name in (names.passage, *names.negatives):
            for value in _listed(row[name]):
                is_titled = isinstance(value, dict) and "text" in value  # as DPR and Tevatron save a passage
                passage = titled_text(path, value) if is_titled else columns.cell(path, name, value)
                grade = float(name == names.passage)
                if grade and names.grade and query and passage:
                    grade = _grade(path, place, names.grade, row[names.grade])
                yield query, passage, grade


def _as_grade(text: str) -> float | None:
    return _WORDS.get(text.casefold(), decimal(text))


def _grade(path: Path, place: int, column: str, value: Any) -> float:
    if (grade := _as_grade(text := columns.cell(path, column, value))) is None or not 0 <= grade < 1e30:
        raise UserError(
            f"{path}, row {place}: {column} holds {text[:40]!r}, but a passage's relevance is 0 or a number above it"
        )
    return grade


def _from_squad(path: Path, settings: TaskSettings) -> Iterator[Judgement]:
    """A question that its paragraph does not answer has no passage."""
    for context, questions in squad_paragraphs(path, columns.rows(path, (), settings)):
        passage = columns.cell(path, "context", context)
        yield "", passage, 0.0
        for each in questions:
            yield columns.cell(path, "question", each["question"]), passage, float(not each.get("is_impossible"))


def _numbered(path: Path, judgements: Iterator[Judgement]) -> Examples:
    """One for each different query. All passages of the file are candidates, also those that no query asks for."""
    passages: dict[str, int] = {}
    judged: dict[str, Judged] = {}
    for query, passage, grade in judgements:
        own = judged.setdefault(query, {}) if query else {}
        if passage:
            number = passages.setdefault(passage, len(passages))
            own[number] = max(grade, own.get(number, 0.0))
    return _examples(path, list(judged.items()), list(passages))


def _examples(path: Path, judged: list[tuple[str, Judged]], passages: list[str]) -> Examples:
    kept = [(query, sorted(own.items())) for query, own in judged if any(own.values())]
    if not kept:
        raise UserError(f"{path} has no query with a relevant passage")
    if len(passages) < 2:
        raise UserError(f"{path} has only one passage, so there is nothing to choose from: see --text-column")
    if left_out := len(judged) - len(kept):
        log.warning("%s: left out %d of %d queries, which have no relevant passage", path, left_out, len(judged))
    groups = [next(number for number, grade in own if grade) for _, own in kept]
    return Examples([[query] for query, _ in kept], [own for _, own in kept], groups, passages)
