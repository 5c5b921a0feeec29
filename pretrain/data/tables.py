"""Rows of CSV, TSV, JSON Lines, Parquet and Arrow files."""

import csv
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pretrain.data.streams import BLOCK, COMPRESSIONS, first_line, format_suffix, open_bytes, open_text
from pretrain.errors import UserError

Row = dict[str, Any]

_JSON = (".jsonl", ".ndjson", ".json")
_COLUMNAR = (".parquet", ".arrow", ".feather")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON, *_COLUMNAR)
_SEPARATORS = "\t,;|"
_HEAD = 100  # rows within which a header, or a row with the wanted columns, must stand
_LARGEST = 1 << 28  # characters in a cell, or in a JSON file that must be read whole


def column_key(name: str) -> str:
    """What rows are keyed by."""
    return name.strip().casefold()


def read_table(path: Path, columns: Sequence[str] = (), encoding: str = "utf-8", flag: str = "") -> Iterator[Row]:
    """Stream a table's rows, keyed by `column_key`. A missing value is None, or "" in delimited text.

    Rows hold exactly `columns`, or all columns when none is named. `flag` is the option that names another column.
    """
    wanted, suffix = [column_key(name) for name in columns], format_suffix(path)
    if suffix in _COLUMNAR:
        rows = _columnar_rows(path, wanted)
    elif suffix in _JSON:
        rows = _json_rows(path, wanted, encoding)
    else:
        rows = _delimited_rows(path, wanted, encoding)
    head: list[Row] = []
    for row in islice(rows, _HEAD):  # JSON rows may leave out an empty value
        head.append(row)
        if row.keys() >= set(wanted):
            break
    present = dict.fromkeys(chain.from_iterable(head))
    if head and (absent := [name for name in columns if column_key(name) not in present]):
        listed = ", ".join(repr(name[:40]) for name in islice(present, 20))
        raise UserError(f"{path} has no column {absent[0]!r}, only {listed}" + (flag and f": name one with {flag}"))
    for row in chain(head, rows):
        yield {name: row.get(name) for name in wanted} if wanted else row


def _keys(path: Path, names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    keys = [column_key(name) for name in names]
    if twice := [name for name in wanted if keys.count(name) > 1]:
        raise UserError(f"{path} has more than one column named {twice[0]!r}: rename one")
    return keys


def _columnar_rows(path: Path, wanted: list[str]) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        file = stack.enter_context(open_bytes(path))
        if path.suffix.lower() in COMPRESSIONS:  # these formats seek
            packed, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, file)
            file.seek(0)
        try:
            if format_suffix(path) == ".parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
                names = [name for name in table.schema_arrow.names if column_key(name) in wanted]
                batches = table.iter_batches(256, columns=names if wanted and len(names) >= len(wanted) else None)
            else:
                is_stream = file.read(6) != b"ARROW1"
                file.seek(0)
                reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
                batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            for batch in batches:
                batch = batch.rename_columns(_keys(path, batch.schema.names, wanted))
                if wanted and set(batch.schema.names) >= set(wanted):
                    batch = batch.select(wanted)
                for start in range(0, len(batch), 256):
                    yield from batch.slice(start, 256).to_pylist()
        except pyarrow.ArrowException as error:
            raise UserError(f"cannot read {path}: {first_line(error)}") from None


def _json_rows(path: Path, wanted: list[str], encoding: str) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        start = file.read(BLOCK).lstrip()
    with open_text(path, encoding) as file:
        if start.startswith("["):
            if len(text := file.read(_LARGEST)) == _LARGEST:
                raise UserError(f"{path} is one JSON array, too large to read whole: save it as JSON Lines")
            records: Iterable[tuple[int, Any]] = enumerate(_parse(path, 1, text), 1)
        else:
            records = ((number, _parse(path, number, line)) for number, line in enumerate(file, 1) if line.strip())
        for number, record in records:
            if record is not None and not isinstance(record, dict):
                raise UserError(f'{path}, row {number} is not a JSON object such as {{"text": "..."}}')
            record = record or {}
            yield dict(zip(_keys(path, record, wanted), record.values(), strict=True))


def _parse(path: Path, line: int, text: str) -> Any:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        raise UserError(f"{where} is not valid JSON ({error.msg}): expected one object a line") from None


def _delimited_rows(path: Path, wanted: list[str], encoding: str) -> Iterator[Row]:
    csv.field_size_limit(_LARGEST)
    with open_text(path, encoding) as file:
        head = list(islice(file, _HEAD))
        skipped, separator = _find_header(head, wanted)
        quoted = separator != "\t" or _is_quoted(path, encoding, skipped)
        reader = _reader(chain(head[skipped:], file), separator, quoted)
        line = skipped + 1
        try:
            header: list[str] = next(reader, [])
            keys = _keys(path, header, wanted)
            line = skipped + reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells[len(keys) :]):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(keys)}")
                # Files joined end to end repeat their header.
                if cells != header and (len(cells) == len(keys) or any(cell.strip() for cell in cells)):
                    yield dict(zip(keys, chain(cells, [""] * len(keys)), strict=False))
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            advice = f"put quotes around a cell that holds {separator!r} or a quote, and double the quotes in it"
            raise UserError(f"{path}, line {line}: {error}; {advice}") from None


def _reader(lines: Iterable[str], separator: str, quoted: bool, strict: bool = True) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=quoting, strict=strict, skipinitialspace=True)


def _find_header(lines: list[str], wanted: list[str]) -> tuple[int, str]:
    """The header's line and separator: the first line with the wanted names or, failing that, as wide as the rows.

    A single column counts as tab-separated, so that bare commas in it stay text.
    """
    splits = [
        (number, separator, [column_key(cell) for cell in next(_reader([line], separator, True, strict=False), [])])
        for number, line in enumerate(lines)
        if line.strip()
        for separator in _SEPARATORS
    ]
    if named := [split for split in splits if wanted and set(split[2]) >= set(wanted)]:
        number, separator, cells = named[0]
        # In a table with no such column, "text" may be a value, as under a column "type". Then other rows have it too.
        column = cells.index(wanted[0])
        echoes = (other[2] != cells and other[2][column : column + 1] == wanted[:1] for other in named)
        if number == splits[0][0] or not any(echoes):
            return number, separator

    def fit(split: tuple[int, str, list[str]]) -> tuple[bool, int]:
        number, separator, cells = split
        rows = [len(row) for row in _reader(lines[number:], separator, separator != "\t", strict=False) if row]
        return sum(map(bool, cells)) > 1 and rows.count(len(cells)) > len(rows) * 0.8, -number

    return max(splits[: 20 * len(_SEPARATORS)], key=fit)[:2] if splits else (0, "\t")


def _is_quoted(path: Path, encoding: str, skipped: int) -> bool:
    """Spreadsheets quote tab-separated cells as in CSV. GLUE does not, and its stray quotes would swallow rows."""
    with open_text(path, encoding) as file:
        rows = _reader(islice(file, skipped, None), "\t", quoted=True)
        try:
            width = len(next(rows, []))
            # Two stray quotes that happen to pair up leave a cell that holds the line break and a row's worth of tabs.
            return not any(
                "\n" in cell
                and cell.count("\t") >= width - 1 > 0
                and cell.count("\t") == cell.count("\n") * (width - 1)
                for row in islice(rows, 200_000)
                for cell in row
            )
        except csv.Error:
            return False
