"""Rows of CSV, TSV, JSON Lines, Parquet and Arrow files."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from pretrain.data.read.delimited import (
    HEAD_ROWS,
    LARGEST,
    NO_HEADER,
    Keys,
    Row,
    column_key,
    column_keys,
    delimited_rows,
    distinct_names,
)
from pretrain.data.read.formats import COLUMNAR, HEAD, JSON, TABLES, is_json, named_format
from pretrain.data.read.streams import BLOCK, COMPRESSIONS, TOO_DEEP, open_bytes, open_text, what_it_is
from pretrain.errors import UserError, first_line

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_OPENS_OBJECT = re.compile(r"\s*\{\s*(\n|$)")  # as JSON does when it is indented
_ARRAY_LINE = re.compile(r'\[\s*".*\}\s*\]\s*\n\s*\[')  # a text with its annotations, as spaCy's users save them


class MissingColumn(UserError):
    """It is raised before any row is given."""

    def __init__(self, message: str, head: Sequence[Row] = ()) -> None:
        super().__init__(message)
        self.head = head  # the table's first rows


def read_table(
    path: Path,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
    flag: str = "",
    *,
    data_format: str | None = None,
    no_header: bool = False,
    keep_whitespace: bool = False,
    with_others: bool = False,
) -> Iterator[Row]:
    """Stream a table's rows, keyed by `column_key`. A missing value is None, or "" in delimited text.

    Rows hold exactly `columns`, or all columns if none is named or `with_others` is set.
    `flag` is the option that names another column.
    `data_format` is for a file whose suffix names no format.
    With `no_header`, delimited columns are named "1", "2" and so on.
    """
    wanted, kind = [column_key(name) for name in columns], _kind(path, encoding, data_format)
    advice = f": name one with {flag}" if flag else ""
    if kind in COLUMNAR:
        rows = _columnar_rows(path, wanted, kind, bool(wanted) and not with_others, column_keys)
    elif kind in JSON:
        rows = _json_rows(path, wanted, encoding, column_keys)
    else:
        rows = delimited_rows(path, wanted, encoding, no_header, keep_whitespace, column_keys)
        advice += "" if no_header else f"; {NO_HEADER}"
    head: list[Row] = []
    for row in islice(rows, HEAD_ROWS):  # JSON rows may leave out an empty value
        head.append(row)
        if row.keys() >= set(wanted):
            break
    present = dict.fromkeys(chain.from_iterable(head))
    if head and (absent := [name for name in columns if column_key(name) not in present]):
        if len(head) == 1 and (inner := _list_of_rows(head[0])):
            raise MissingColumn(
                f"{path} is one object, with its rows in a list under {inner!r}: "
                "save that list by itself, as a JSON array or as JSON Lines",
                head,
            )
        listed = ", ".join(repr(name[:40]) for name in islice(present, 20))
        raise MissingColumn(f"{path} has no column {absent[0]!r}, only {listed}{advice}", head)
    for row in chain(head, rows):
        own = {name: row.get(name) for name in wanted}
        yield own if wanted and not with_others else row | own


def rows_as_written(
    path: Path, columns: Sequence[str], encoding: str, data_format: str | None, no_header: bool
) -> Iterator[Row]:
    """Whole rows, under the file's own names and with its own spaces. `columns` only help to find the header."""
    wanted, kind = [column_key(name) for name in columns], _kind(path, encoding, data_format)
    if kind in COLUMNAR:
        return _columnar_rows(path, [], kind, False, distinct_names)
    if kind in JSON:
        return _json_rows(path, wanted, encoding, distinct_names)
    with open_text(path, encoding) as file:
        first = file.read(HEAD).lstrip().partition("\n")[0]
    is_spaced = not no_header and re.search("[,;|] ", first) and not re.search(r"\t|[,;|]\S", first)  # as in "id, text"
    return delimited_rows(path, wanted, encoding, no_header, not is_spaced, distinct_names)


def _kind(path: Path, encoding: str, data_format: str | None) -> str:
    if (kind := named_format(path, data_format)) and kind in TABLES:
        return kind
    with open_text(path, encoding) as file:
        return "jsonl" if is_json(file.read(HEAD)) else "csv"


def _list_of_rows(row: Row) -> str | None:
    lists = (name for name, value in row.items() if isinstance(value, list) and value and isinstance(value[0], dict))
    return next(lists, None)


def _columnar_rows(path: Path, wanted: list[str], kind: str, only_wanted: bool, keys: Keys) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(path))
        if path.suffix.lower() in COMPRESSIONS:  # these formats seek
            packed, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, file)
            file.seek(0)
        try:
            if kind == "parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
                names = [name for name in table.schema_arrow.names if column_key(name) in wanted]
                batches = table.iter_batches(256, columns=names if only_wanted and len(names) >= len(wanted) else None)
            else:
                is_stream = file.read(6) != b"ARROW1"
                file.seek(0)
                reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
                batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            for batch in batches:
                batch = batch.rename_columns(keys(path, batch.schema.names, wanted))
                if only_wanted and set(batch.schema.names) >= set(wanted):
                    batch = batch.select(wanted)
                for number, field in enumerate(batch.schema):
                    if field.name in wanted:
                        continue
                    if wanted and pyarrow.types.is_nested(field.type):  # such as vectors, which are slow to convert
                        batch = batch.set_column(number, field.name, batch[number].is_valid())
                    elif pyarrow.types.is_temporal(field.type):  # Python's dates have a narrower range
                        batch = batch.set_column(number, field.name, batch[number].cast(pyarrow.string()))
                for start in range(0, len(batch), 256):
                    yield from batch.slice(start, 256).to_pylist()
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UserError(what_it_is(path, kind) or f"cannot read {path}: {first_line(error)}") from None


def json_values(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """Each line of JSON Lines or item of an array, with its number."""
    with open_text(path, encoding) as file:
        start = file.read(BLOCK).lstrip()
    with open_text(path, encoding) as file:
        is_whole = (start.startswith("[") and not _ARRAY_LINE.match(start)) or _OPENS_OBJECT.match(start)
        yield from enumerate(_values(path, file), 1) if is_whole else _lines(path, file)


def _json_rows(path: Path, wanted: list[str], encoding: str, keys: Keys) -> Iterator[Row]:
    for number, record in json_values(path, encoding):
        if record is not None and not isinstance(record, dict):
            raise UserError(f'{path}, row {number} is not a JSON object such as {{"text": "..."}}')
        record = record or {}
        yield dict(zip(keys(path, record, wanted), record.values(), strict=True))


def _lines(path: Path, file: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                record = _DECODER.decode(line.rstrip())
            except (ValueError, RecursionError) as error:
                raise _invalid(path, number, error, ": expected one object a line") from None
            yield number, record


def _values(path: Path, file: TextIO) -> Iterator[Any]:
    """The items of an array, or indented objects one after another."""
    if len(text := file.read(LARGEST)) == LARGEST:
        raise UserError(f"{path} is one JSON value, too large to read whole: save it as JSON Lines")
    place = 0
    while (space := _SPACE.match(text, place)) and space.end() < len(text):
        try:
            value, place = _DECODER.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            raise _invalid(path, 1, error) from None
        yield from value if isinstance(value, list) else [value]


def _invalid(path: Path, line: int, error: Exception, expected: str = "") -> UserError:
    if isinstance(error, RecursionError):
        return UserError(f"{path}, line {line} is {TOO_DEEP}")
    where, cause = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", first_line(error))
    advice = "" if named_format(path) else "; if it is plain text, pass --data-format text"
    return UserError(what_it_is(path) or f"{path}, line {where} is not valid JSON ({cause}){expected}{advice}")
