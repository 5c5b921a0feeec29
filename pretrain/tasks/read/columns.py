"""The rows of a labelled table, and which of its columns hold the text and the label."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from pretrain.data import column_key, read_table
from pretrain.data.read.formats import COLUMNAR, JSON, named_format
from pretrain.data.read.labelled import COLA, LABELS, TEXTS, cola_rows, is_cola
from pretrain.data.read.streams import without_surrogates
from pretrain.errors import UserError
from pretrain.tasks.read.tool_formats import converted_rows, is_converted
from pretrain.tasks.settings import TaskSettings

Row = dict[str, Any]

_SECOND_TEXTS = ("hypothesis", "question", "query", "claim", "aspect", "context", "passage", "text2", "sentence2")
_PEOPLE = re.compile("annotator|rater|worker|user|author|reviewer")
IDS = ("", "id", "idx", "index", "unnamed: 0")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_SPANS = re.compile(r"""\[\s*([\[(]\s*\d+\s*,\s*\d+\s*,\s*['"]|\{.*['"](start|start_?offset)['"]:)""", re.IGNORECASE)
_STRUCTURED = re.compile(r"""\s*(\[\s*([\[({'"]|\]\s*$)|\{\s*['"])""")
_NUMPY_ARRAY = re.compile(
    r"array\((\[.*?\])(,\s*dtype=\w+)?\)(?=\s*[,}])", re.DOTALL
)  # as `datasets` writes a CSV file


def holds_lists(path: Path, settings: TaskSettings) -> bool:
    """Whether the file's format can have a list in a cell."""
    is_typed = named_format(path) in (*JSON, *COLUMNAR)
    return is_typed or (not settings.no_header and is_converted(path, settings.encoding))


def rows(path: Path, columns: Sequence[str], settings: TaskSettings) -> Iterator[Row]:
    """With all their columns, among which must be `columns`."""
    if not settings.no_header and (converted := converted_rows(path, settings.encoding)):
        every = list(converted) if columns else converted
        if columns and (absent := [name for name in columns if not any(name in row for row in every)]):
            raise unclear(path, names_in(list(every)), f"none is {absent[0]!r}; see --text-column and --label-column")
        yield from (dict.fromkeys(columns) | row for row in every)
        return
    if set(columns) <= set(COLA) and not settings.no_header and is_cola(path, settings.encoding):
        yield from cola_rows(path, settings.encoding)
        return
    if settings.no_header and holds_lists(path, settings):
        raise UserError(f"--no-header is for CSV, TSV and CoNLL files, and {path} names its columns")
    flags = "--text-column or --label-column"
    table = read_table(path, columns, settings.encoding, flags, no_header=settings.no_header, with_others=True)
    for row in islice(table, int(settings.no_header)):
        cells = set(map(column_key, row.values()))
        if not (cells.isdisjoint(LABELS) or cells.isdisjoint(chain(*TEXTS))):
            raise UserError(f"{path} begins with the header {quoted(row.values())}: leave out --no-header")
        yield row
    yield from table


def first_rows(path: Path, settings: TaskSettings) -> list[Row]:
    """Enough of them to tell what the table holds."""
    head = list(islice(rows(path, (), settings), 100))
    if not any(head):
        raise UserError(f"{path} has no examples")
    return head


def names_in(head: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(head)))


def quoted(names: Iterable[str], most: int = 10) -> str:
    """The first few, for a message."""
    return ", ".join(repr(name[:40]) for name in islice(names, most))


def unclear(path: Path, present: Sequence[str], question: str) -> UserError:
    return UserError(f"{path} has the columns {quoted(present, 20)}: {question}")


def refuse_if_headless(path: Path, head: Sequence[Row], settings: TaskSettings) -> None:
    """For a table whose names are not the usual ones. A header has no sentences, and no values of its own columns."""
    if settings.no_header or holds_lists(path, settings):
        return
    names = names_in(head)
    if any(len(name.split()) > 4 or (name and any(column_key(row[name]) == name for row in head)) for name in names):
        first = ", ".join(repr(name[:30]) for name in names[:5])
        flags = "--text-column" + " and --label-column" * (settings.task != "search")
        raise UserError(
            f"{path} has no header, since its first row is {first}: pass --no-header, and give {flags} by number, "
            "from 1"
        )


def refuse_spans(path: Path, head: Sequence[Row], names: Iterable[str]) -> None:
    for name in names:
        if any(_SPANS.match(str(row.get(name))) for row in head):
            raise UserError(
                f"{path}: the column {name!r} holds spans of characters, which are for --task tags: "
                "for a label of the whole text, name its column with --label-column"
            )


def text_and_label(path: Path, settings: TaskSettings) -> tuple[tuple[str, ...], str]:
    texts, label = tuple(map(column_key, settings.text_column)), column_key(settings.label_column or "")
    if label in texts:
        raise UserError(f"the column {label!r} cannot be both --text-column and --label-column")
    if texts and label:
        refuse_spans(path, list(islice(rows(path, (*texts, label), settings), 100)), [label])
        return texts, label

    head = first_rows(path, settings)
    present = names_in(head)
    free = [name for name in present if name not in (*IDS, *texts, label)]
    if settings.no_header and not texts:
        prose = [name for name in free if sum(" " in row[name].strip() for row in head) > len(head) / 2]
        texts = tuple(prose) if len(prose) <= 2 else ()
    if not label and (usual := [name for name in LABELS if name in free]):
        if len(usual) > 1 and "label" not in usual[0]:
            raise unclear(path, present, f"say which of {quoted(usual)} holds the label, with --label-column")
        label = usual[0]
    free = [name for name in free if name != label]
    texts = texts or next((names for names in TEXTS if set(names) <= set(free)), ())
    free = [name for name in free if name not in texts]
    if len(free) == 1 and bool(texts) != bool(label):  # one column is left, and one part to fill
        texts, label, free = texts or (free[0],), label or free[0], []
    refuse_spans(path, head, [label] if label else free)
    if not (label and texts):
        refuse_if_headless(path, head, settings)
    if not label:
        each = "; for a label in each column, pass --task labels" * (len(free) > 2 and not settings.task)
        raise unclear(path, present, f"say which holds the label, with --label-column{each}")
    if not texts:
        search = "; to rank passages for each query, pass --task search" * ("query" in free and not settings.task)
        raise unclear(path, present, f"say which one or two hold the text, with --text-column{search}")
    for name in _second_texts(head, texts[0], label, free) if len(texts) == 1 and not settings.text_column else ():
        if any(row.get(name) != head[0].get(name) for row in rows(path, (), settings) if any(row.values())):
            alone = f"--text-column {texts[0]!r}"
            raise unclear(path, present, f"if the label depends on {name!r}, pass {alone} {name!r}; if not, {alone}")
    return texts, label


def _second_texts(head: Sequence[Row], text: str, label: str, free: Sequence[str]) -> Iterator[str]:
    """Columns that are named as the second text of a pair is, or that tell why one text has several labels.

    Ids, dates, annotators and the label's own name tell that too, but a model must not read them.
    """

    def count(*names: str) -> int:
        return len({tuple(str(row.get(name)) for name in names) for row in head})

    has_conflicts = count(text, label) > 1.1 * count(text)
    for name in free:
        cells = [str(row[name]) for row in head if row.get(name)]
        if name in _SECOND_TEXTS and any(number(each) is None for each in cells):
            yield name
        elif has_conflicts and count(text, name) == count(text, name, label) and not _PEOPLE.search(name):
            names_label = count(name) == count(label) == count(name, label) < len(head) / 2
            if not (names_label or all(re.search(r"\d", each) for each in cells)):
                yield name


def cell(path: Path, column: str, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{path}: {column} holds {str(value)[:40]}, not a single text or number")
    return "" if value is None or value != value else without_surrogates(str(value).strip())  # pandas saves NaN


def text_as_written(path: Path, column: str, value: Any) -> str:
    """With the spaces around it, which offsets count."""
    return without_surrogates(value) if isinstance(value, str) else cell(path, column, value)


def items(value: Any) -> list[Any]:
    """Those of a list, also one that is written into a cell of text, or stored as an object of equally long lists."""
    if isinstance(value, str) and _STRUCTURED.match(value):
        for parse in (json.loads, lambda text: ast.literal_eval(_NUMPY_ARRAY.sub(r"\1", text).strip())):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value)
                break
    if isinstance(value, dict) and value and all(isinstance(each, list) for each in value.values()):
        return [dict(zip(value, own, strict=True)) for own in zip_longest(*value.values())]
    return value if isinstance(value, list) else [] if value in (None, "") or value != value else [value]


def number(text: str) -> float | None:
    """Unlike `float`, it takes neither nan nor 1_000 for one."""
    return float(text) if _NUMBER.fullmatch(text) else None
