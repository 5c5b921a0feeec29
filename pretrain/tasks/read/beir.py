"""A BEIR folder: corpus.jsonl and queries.jsonl have the texts, and qrels/NAME.tsv joins them by their ids."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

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


def is_beir(path: Path, settings: TaskSettings) -> bool:
    """Whether this is such a folder, or a table of judgements that has ids and no text."""
    if path.is_dir():
        return (path / "qrels").is_dir() or (path / "corpus.jsonl").is_file()
    with suppress(UserError):  # it is no table
        return bool(_qrels_columns(path, settings))
    return False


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

    def read(self, path: Path, split: str) -> tuple[Path, list[tuple[str, Judged]], list[str]]:
        """The qrels file, its queries, and all passages of the collection. `path` is that file, or the folder."""
        if path.is_dir() and (self._settings.text_column or self._settings.label_column or self._settings.no_header):
            raise UserError(
                f"{path} is a BEIR folder, whose columns are known: "
                "leave out --text-column, --label-column and --no-header"
            )
        qrels = _qrels_of(path, split) if path.is_dir() else path
        folder = next((each for each in qrels.absolute().parents[:2] if (each / "corpus.jsonl").is_file()), None)
        if folder is None or not (folder / "queries.jsonl").is_file():
            raise UserError(
                f"{qrels} holds the ids of queries and passages, and not their texts: give a BEIR folder, which has "
                f"corpus.jsonl, queries.jsonl and qrels/{split}.tsv"
            )
        queries, passages = (self._texts_in(folder / name) for name in ("queries.jsonl", "corpus.jsonl"))
        numbers = {id: number for number, id in enumerate(passages)}
        judged: dict[str, Judged] = {}
        unknown, judgements = [], self._judgements(qrels)
        for row, query, passage, grade in judgements:
            if query not in queries or passage not in numbers:
                name, id = ("corpus", passage) if query in queries else ("queries", query)
                unknown.append(f"row {row} has the id {id[:40]!r}, which {folder / name}.jsonl lacks")
            else:
                own = judged.setdefault(query, {})
                own[numbers[passage]] = max(grade, own.get(numbers[passage], 0.0))
        if len(unknown) > len(judgements) / 20:  # published collections lack a few
            raise UserError(f"{qrels}: {unknown[0]}, and {len(unknown)} of its {len(judgements)} rows have such an id")
        if unknown:
            log.warning("%s: left out %d of %d rows, since %s", qrels, len(unknown), len(judgements), unknown[0])
        return qrels, [(queries[id], own) for id, own in judged.items()], list(passages.values())

    def _judgements(self, qrels: Path) -> list[tuple[int, str, str, float]]:
        """As in trec_eval, a grade below 0 is irrelevant."""
        if not (names := _qrels_columns(qrels, self._settings)):
            raise UserError(f"{qrels} must begin with the header query-id, corpus-id, score")
        judgements = []
        for place, row in used_rows(qrels, names, self._settings).items():
            query, passage, *given = (columns.cell(qrels, name, row[name]) for name in names)
            if (grade := decimal(given[0]) if given else 1.0) is None:
                raise UserError(f"{qrels}, row {place}: {names[2]} holds {given[0][:40]!r}, which is no number")
            judgements.append((place, query, passage, max(0.0, grade)))
        return judgements

    def _texts_in(self, path: Path) -> dict[str, str]:
        if path not in self._texts:
            texts: dict[str, str] = {}
            for row in columns.rows(path, ("_id", "text"), self._settings):
                id, text = columns.cell(path, "_id", row["_id"]), titled_text(path, row)
                if texts.setdefault(id, text) != text:
                    raise UserError(f"{path} has two texts with the _id {id[:40]!r}")
            self._texts[path] = texts
        return self._texts[path]


def titled_text(path: Path, row: dict[str, Any]) -> str:
    """Joined as BEIR joins them."""
    return " ".join(filter(None, (columns.cell(path, name, row.get(name)) for name in ("title", "text"))))


def _qrels_of(folder: Path, split: str) -> Path:
    if (path := folder / "qrels" / f"{split}.tsv").is_file():
        return path
    others = ", ".join(sorted(f"qrels/{each.name}" for each in folder.glob("qrels/*.tsv")))
    advice = f": to use one of {others}, give that file" if others else ", as a BEIR folder has"
    raise UserError(f"--{split} {folder} has no qrels/{split}.tsv{advice}")
