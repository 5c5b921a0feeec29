"""The text of tables of labelled examples, so that a task's own --train file can be --data too."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product, zip_longest
from pathlib import Path

from pretrain.config.data import CorpusSettings
from pretrain.data.read.delimited import Row
from pretrain.data.read.streams import format_suffix, open_text
from pretrain.data.read.tables import read_table
from pretrain.errors import UserError

log = logging.getLogger(__name__)

# The names in GLUE's own files and on the hub. The first that a table has is taken.
TEXTS = (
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
LABELS = ("gold_label", "label", "labels", "is_duplicate", "quality", "score", "class", "target")
LABEL_LISTS = ("labels", "label", "tags", "categories", "topics", "genres", "classes", "targets", "target", "accept")
COLA = ("source", "label", "mark", "sentence")  # its files have no header
_COLA_ROW = re.compile(r"[a-z][\w-]*\t[01]\t[*?]*\t[^\t]+")
OF_SEARCH = tuple(product(("query", "question", "anchor"), ("passage", "positive", "context", "document")))
WORD_LISTS = ("tokens", "words")
_WORDS = re.compile(r"[^\W\d]\W*\s\W*[^\W\d]|[^\x00-\x7f]")  # two of them, or a script that may have no spaces
_reported: set[tuple[str, ...]] = set()  # a file is read several times, and a folder may hold thousands


def is_cola(path: Path, encoding: str) -> bool:
    return format_suffix(path) == ".tsv" and any(
        _COLA_ROW.fullmatch(line) for line in islice(_lines(path, encoding), 1)
    )


def cola_rows(path: Path, encoding: str) -> Iterator[Row]:
    return (dict(zip_longest(COLA, line.split("\t", 3))) for line in _lines(path, encoding))


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        yield from (line.rstrip("\n") for line in file if line.strip())


def beir_corpus(folder: Path) -> Path | None:
    """The passages of a collection. Its other files hold the queries and judgements that a model is tested on."""
    files = (folder / name for name in ("corpus.jsonl", "corpus.jsonl.gz", "corpus.tsv", "collection.tsv"))
    corpus = next(filter(Path.is_file, files), None)
    return corpus if corpus and (any(folder.glob("*qrel*")) or any(folder.glob("queries.*"))) else None


def has_titles(row: Row) -> bool:
    """Whether it is one of BEIR's passages, which are searched with their titles."""
    return row.keys() >= {"_id", "title", "text"}


def holds_squad(head: Sequence[Row]) -> bool:
    """Whether a table's first rows are SQuAD's whole object, or the start of its list of articles."""
    articles = head[0].get("data", head)
    return isinstance(articles, list) and any(isinstance(each, dict) and "paragraphs" in each for each in articles[:1])


def squad_questions(path: Path, rows: Iterable[Row]) -> Iterator[Row]:
    """A row for each question, as the hub's copies of SQuAD have."""
    return (question for _, questions in squad_paragraphs(path, rows) for question in questions)


def squad_paragraphs(path: Path, rows: Iterable[Row]) -> Iterator[tuple[object, list[Row]]]:
    """Each context with its questions, from the whole object or from its list of articles."""
    try:
        for article in (article for row in rows for article in row.get("data", [row])):
            for paragraph in article["paragraphs"]:
                shared = {"title": article["title"]} if "title" in article else {}
                shared["context"] = paragraph["context"]
                yield shared["context"], [shared | {"question": own["question"]} | own for own in paragraph["qas"]]
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            f"{path} begins as SQuAD's files do, but not every article has paragraphs, each with a context and with "
            "qas that hold a question"
        ) from None


def labelled_rows(path: Path, kind: str | None, head: Sequence[Row], settings: CorpusSettings) -> Iterator[Row] | None:
    """Rows that hold only each example's texts, or None if the table's first rows, `head`, show no usual layout."""

    def read(*columns: str) -> Iterator[Row]:
        return read_table(path, columns, settings.encoding, data_format=kind, keep_whitespace=settings.keep_whitespace)

    if holds_squad(head):
        return _paragraphs(path, read())
    texts = {name for row in head for name, value in row.items() if _is_text(value)}
    lists = [(name,) for name in WORD_LISTS if any(isinstance(row.get(name), list) for row in head)]
    columns = next((names for names in (*TEXTS, *OF_SEARCH) if texts.issuperset(names)), lists[0] if lists else None)
    if columns and columns not in _reported:
        _reported.add(columns)
        log.info("%s has no column 'text', so its %s is read", path, " with its ".join(map(repr, columns)))
    return read(*columns) if columns else None


def _is_text(value: object) -> bool:
    """Columns with these names may also hold ids or labels."""
    return (
        any(map(_is_text, value)) if isinstance(value, list) else isinstance(value, str) and bool(_WORDS.search(value))
    )


def _paragraphs(path: Path, rows: Iterator[Row]) -> Iterator[Row]:
    try:
        for article in (article for row in rows for article in row.get("data", [row])):
            yield from ({"context": paragraph["context"]} for paragraph in article["paragraphs"])
    except (KeyError, TypeError):
        raise UserError(
            f"{path} begins as SQuAD's files do, but not every article has paragraphs with a context"
        ) from None
