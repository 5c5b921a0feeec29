"""A collection as BEIR or TREC has it: files of passages and of queries, and qrels that join them by their ids."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from pretrain.data.read.streams import open_text
from pretrain.errors import UserError
from pretrain.tasks.read import columns
from pretrain.tasks.read.scores import decimal
from pretrain.tasks.read.used_rows import used_rows
from pretrain.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

Judged = dict[int, float]  # a query's passages by their numbers, with their relevance

_QRELS = (  # the names of its columns
    r"(q|query|question|topic)[-_ ]?id",
    r"(p|d|doc|document|corpus|passage)[-_ ]?(id|no)",
    r"score|rel|relevance|label|grade",
)
_TREC = re.compile(r"(\S+)\s+[Qq]?[\d.]+\s+(\S+)\s+(-?[\d.]+)")  # a query, an unused round, a passage and a grade
_HEADER = re.compile("|".join(["_?id", *_QRELS[:2]]), re.IGNORECASE)
_OF_TEXTS, _OF_QRELS = (".jsonl", ".jsonl.gz", ".tsv", ".tsv.gz"), (".tsv", ".txt", ".trec", ".qrels", "")


def is_beir(path: Path, settings: TaskSettings) -> bool:
    """Whether this is such a folder, or a table of judgements that has ids and no text."""
    if path.is_dir():
        return (path / "qrels").is_dir() or bool(_named(path, ["corpus"], [".jsonl"]) or any(path.glob("qrels.*")))
    with suppress(UserError):  # it is no table
        return _is_trec(path, settings) or bool(_qrels_columns(path, settings))
    return False


def _is_trec(path: Path, settings: TaskSettings) -> bool:
    """Any four columns could look so, so the file must also be named as qrels, or lie in a collection."""
    if not (path.is_file() and ("qrel" in path.name.lower() or _collection_of(path))):
        return False
    with suppress(UserError):  # it may be a table that is not text
        return any(_TREC.fullmatch(line) for _, line in islice(_lines(path, settings), 1))
    return False


def _lines(path: Path, settings: TaskSettings) -> Iterator[tuple[int, str]]:
    with open_text(path, settings.encoding) as file:
        yield from ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip())


def _collection_of(qrels: Path) -> tuple[Path, Path] | None:
    """The files of the queries and the passages. MS MARCO's qrels.NAME.tsv has its own queries.NAME.tsv."""
    own = Path(qrels.name.replace("qrels", "queries")).stem
    for folder in qrels.absolute().parents[:2]:
        queries = _named(folder, [own] * ("queries" in own) + ["queries", "topics"], _OF_TEXTS)
        if queries and (passages := _named(folder, ["corpus", "collection"], _OF_TEXTS)):
            return queries, passages
    return None


def _named(folder: Path, stems: Sequence[str], suffixes: Sequence[str]) -> Path | None:
    return next(filter(Path.is_file, (folder / (stem + suffix) for stem in stems for suffix in suffixes)), None)


def _qrels_columns(path: Path, settings: TaskSettings) -> list[str]:
    """Those of the query's id, the passage's id and the grade, which may be absent. Empty for any other table."""
    present = columns.names_in(columns.first_rows(path, settings))
    found = [next((name for name in present if re.fullmatch(pattern, name)), "") for pattern in _QRELS]
    is_qrels = all(found[:2]) and set(present) <= {*found, *columns.IDS, "q0", "iteration"}
    return list(filter(None, found)) if is_qrels else []


class Collections:
    """Reads each folder's texts once, for all of its qrels."""

    def __init__(self, settings: TaskSettings) -> None:
        self._settings = settings
        self._texts: dict[Path, dict[str, str]] = {}

    def read(self, path: Path, split: str) -> tuple[Path, list[tuple[str, Judged]], list[str], dict[str, int]]:
        """The qrels, their queries, all passages, and `Examples.themselves`. `path` is the qrels, or the folder."""
        if path.is_dir() and (self._settings.text_column or self._settings.label_column or self._settings.no_header):
            raise UserError(
                f"{path} is a BEIR folder, whose columns are known: "
                "leave out --text-column, --label-column and --no-header"
            )
        qrels = _qrels_of(path, split) if path.is_dir() else path
        if not (files := _collection_of(qrels)):
            raise UserError(
                f"{qrels} holds the ids of queries and passages, and not their texts: give a BEIR folder, which has "
                f"corpus.jsonl, queries.jsonl and qrels/{split}.tsv, or put collection.tsv and queries.tsv beside it"
            )
        queries, passages = map(self._texts_in, files)
        numbers = {id: number for number, id in enumerate(passages)}
        judged: dict[str, Judged] = {}
        unknown, judgements = [], self._judgements(qrels)
        for row, query, passage, grade in judgements:
            if query not in queries or passage not in numbers:
                file, id = (files[1], passage) if query in queries else (files[0], query)
                unknown.append(f"row {row} has the id {id[:40]!r}, which {file} lacks")
            else:
                own = judged.setdefault(query, {})
                own[numbers[passage]] = max(grade, own.get(numbers[passage], 0.0))
        if len(unknown) > len(judgements) / 20:  # published collections lack a few
            raise UserError(f"{qrels}: {unknown[0]}, and {len(unknown)} of its {len(judgements)} rows have such an id")
        if unknown:
            log.warning("%s: left out %d of %d rows, since %s", qrels, len(unknown), len(judgements), unknown[0])
        # ArguAna's and Quora's queries are passages too. Other collections reuse ids for other texts.
        same = (id for id in judged if id in passages and passages[id].endswith(queries[id]))
        themselves = {queries[id]: numbers[id] for id in same if not judged[id].get(numbers[id])}
        return qrels, [(queries[id], own) for id, own in judged.items()], list(passages.values()), themselves

    def _judgements(self, qrels: Path) -> list[tuple[int, str, str, float]]:
        """As in trec_eval, a grade below 0 is irrelevant."""
        judgements = []
        for place, column, (query, passage, *given) in self._rows(qrels):
            if (grade := decimal(given[0]) if given else 1.0) is None:
                raise UserError(f"{qrels}, row {place}: {column} holds {given[0][:40]!r}, which is no number")
            judgements.append((place, query, passage, max(0.0, grade)))
        return judgements

    def _rows(self, qrels: Path) -> Iterator[tuple[int, str, Sequence[str]]]:
        """Each one's number, the name of its last column, and its cells."""
        if _is_trec(qrels, self._settings):
            for place, line in _lines(qrels, self._settings):
                if not (found := _TREC.fullmatch(line)):
                    raise UserError(f"{qrels}, line {place}: {line[:60]!r} is not a query, 0, a passage and a grade")
                yield place, "the last column", found.groups()
        elif names := _qrels_columns(qrels, self._settings):
            for place, row in used_rows(qrels, names, self._settings).items():
                yield place, names[-1], [columns.cell(qrels, name, row[name]) for name in names]
        else:
            raise UserError(f"{qrels} must begin with the header query-id, corpus-id, score, or be TREC's qrels")

    def _texts_in(self, path: Path) -> dict[str, str]:
        if path not in self._texts:
            texts: dict[str, str] = {}
            for id, text in self._entries(path):
                if texts.setdefault(id, text) != text:
                    raise UserError(f"{path} has two texts with the _id {id[:40]!r}")
            self._texts[path] = texts
        return self._texts[path]

    def _entries(self, path: Path) -> Iterator[tuple[str, str]]:
        if ".tsv" not in path.suffixes:
            for row in columns.rows(path, ("_id", "text"), self._settings):
                yield columns.cell(path, "_id", row["_id"]), titled_text(path, row)
            return
        for place, line in _lines(path, self._settings):  # MS MARCO quotes nothing
            id, *texts = line.split("\t")
            if " " in id.strip():
                raise UserError(f"{path}, line {place}: it must have an id, a tab and a text")
            if not _HEADER.fullmatch(id.strip()):
                yield id.strip(), " ".join(filter(None, map(str.strip, texts)))


def titled_text(path: Path, row: dict[str, Any]) -> str:
    """Joined as BEIR joins them."""
    return " ".join(filter(None, (columns.cell(path, name, row.get(name)) for name in ("title", "text"))))


def _qrels_of(folder: Path, split: str) -> Path:
    if path := _named(folder, [f"qrels/{split}", f"qrels.{split}"], _OF_QRELS):
        return path
    others = ", ".join(
        sorted(str(each.relative_to(folder)) for name in ("qrels/*", "qrels.*") for each in folder.glob(name))
    )
    advice = f": to use one of {others}, give that file" if others else ", as a BEIR folder has"
    raise UserError(f"--{split} {folder} has no qrels/{split}.tsv{advice}")
