"""Queries and the passages that answer them, from tables of pairs or triplets, or from SQuAD's JSON."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.data import column_key
from pretrain.errors import UserError
from pretrain.tasks.read import columns
from pretrain.tasks.read.examples import Examples, Splits
from pretrain.tasks.read.labelled_tables import label_key
from pretrain.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

_QUERIES = ("query", "question", "anchor")
_PASSAGES = ("passage", "positive", "pos", "context", "document", "paragraph", "answer")
_NEGATIVES = ("negative", "negatives", "neg")  # also negative_1, negative_2 and so on
_GRADES = ("relevance", "relevant", "label", "labels")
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
    is_pairs = names & set(_QUERIES) and names & set(_PASSAGES) and not names & {*columns.LABELS, "text"}
    return bool(is_pairs) or _is_squad(head)


def read_queries(settings: TaskSettings) -> tuple[Splits, str]:
    """An example's target is a list of passages' numbers with their relevance. Also says how the first file is read."""
    splits, layouts = {}, []
    for name, path in settings.files.items():
        head = columns.first_rows(path, settings)
        names = None if _is_squad(head) else _columns(path, head, settings)
        splits[name] = _examples(path, _from_table(path, names, settings) if names else _from_squad(path, settings))
        layouts.append(str(names or "question -> context"))
    return splits, layouts[0]


def _columns(path: Path, head: Sequence[columns.Row], settings: TaskSettings) -> _Columns:
    present, texts = columns.names_in(head), [column_key(name) for name in settings.text_column]
    grade = column_key(settings.label_column or "") or next(
        (n for n in _GRADES if n in present and n not in texts), None
    )
    negatives = [name for name in present if name.rstrip("_0123456789") in _NEGATIVES and name not in texts]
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
    return _Columns(texts[0], texts[1], grade, negatives)


def _from_table(path: Path, names: _Columns, settings: TaskSettings) -> Iterator[Judgement]:
    wanted = [names.query, names.passage, *filter(None, [names.grade]), *names.negatives]
    for row in columns.rows(path, wanted, settings):
        query = columns.cell(path, names.query, row[names.query])
        for name in (names.passage, *names.negatives):
            for value in row[name] or [""] if isinstance(row[name], list) else [row[name]]:
                passage, grade = columns.cell(path, name, value), float(name == names.passage)
                if grade and names.grade and query and passage:
                    grade = _grade(path, names.grade, row[names.grade])
                yield query, passage, grade


def _grade(path: Path, column: str, value: Any) -> float:
    text = columns.cell(path, column, value)
    if (grade := _WORDS.get(text.casefold())) is not None:
        return grade
    if not 0 <= label_key(text)[0] < 1e30:
        raise UserError(f"{path}: {column} holds {text[:40]!r}, but a passage's relevance is 0 or a number above it")
    return float(text)


def _is_squad(head: Sequence[columns.Row]) -> bool:
    articles = head[0].get("data", head)
    return isinstance(articles, list) and any(isinstance(each, dict) and "paragraphs" in each for each in articles[:1])


def _from_squad(path: Path, settings: TaskSettings) -> Iterator[Judgement]:
    """The whole object, or its list of articles. A question that its paragraph does not answer has no passage."""
    try:
        for row in columns.rows(path, (), settings):
            for paragraph in (each for article in row.get("data", [row]) for each in article["paragraphs"]):
                passage = columns.cell(path, "context", paragraph["context"])
                yield "", passage, 0.0
                for each in paragraph["qas"]:
                    yield (
                        columns.cell(path, "question", each["question"]),
                        passage,
                        float(not each.get("is_impossible")),
                    )
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            f"{path} begins as SQuAD's files do, but not every article has paragraphs, each with a context and with "
            "qas that hold a question"
        ) from None


def _examples(path: Path, judgements: Iterator[Judgement]) -> Examples:
    """One for each different query. All passages of the file are candidates, also those that no query asks for."""
    passages: dict[str, int] = {}
    judged: dict[str, dict[int, float]] = {}
    for query, passage, grade in judgements:
        own = judged.setdefault(query, {}) if query else {}
        if passage:
            number = passages.setdefault(passage, len(passages))
            own[number] = max(grade, own.get(number, 0.0))
    kept = {query: sorted(own.items()) for query, own in judged.items() if any(own.values())}
    if not kept:
        raise UserError(f"{path} has no query with a relevant passage")
    if len(passages) < 2:
        raise UserError(f"{path} has only one passage, so there is nothing to choose from: see --text-column")
    if left_out := len(judged) - len(kept):
        log.warning("%s: left out %d of %d queries, which have no relevant passage", path, left_out, len(judged))
    groups = [next(number for number, grade in own if grade) for own in kept.values()]
    return Examples([[query] for query in kept], list(kept.values()), groups, list(passages))
