"""Rows of CSV and TSV files, as spreadsheets and scripts save them.

DuckDB's and pyarrow's readers are not used. Both refuse a table with a title above its header, and both merge rows of
GLUE's TSV files at stray quotes.
"""

import csv
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from pretrain.data.read.streams import open_text
from pretrain.errors import UserError

log = logging.getLogger(__name__)

Row = dict[str, Any]
Keys = Callable[[Path, Iterable[str], Sequence[str]], list[str]]  # from the names of columns, as `column_keys`

SEPARATORS = "\t,;|"
HEAD_ROWS = 100  # within which a header, or a row with the wanted columns, must stand
LARGEST = 1 << 28  # characters in a cell, or in a JSON file that must be read whole
NO_HEADER = "if its first row is data, pass --no-header and give columns by number, from 1"
_LONGEST_TITLE = 5  # lines
_LINE_END = 100_000  # characters at each end of a line that show the layout, which is tried out many times


def column_key(name: str) -> str:
    """The key of a column in a row: its name without case or surrounding spaces."""
    return name.strip().casefold()


def column_keys(path: Path, names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    keys = [column_key(name) for name in names]
    if twice := [name for name in wanted if keys.count(name) > 1]:
        raise UserError(f"{path} has more than one column named {twice[0]!r}: rename one")
    return keys


def distinct_names(_path: Path, names: Iterable[str], _wanted: Sequence[str]) -> list[str]:
    """As they are written. One that is repeated gets a number, as in pandas."""
    found: dict[str, None] = {}
    for name in names:
        options = chain([name], (f"{name}.{number}" for number in count(1)))
        found[next(each for each in options if each not in found)] = None
    return list(found)


def delimited_rows(
    path: Path, wanted: list[str], encoding: str, no_header: bool, exact: bool, keys_of: Keys
) -> Iterator[Row]:
    """With `exact`, a cell keeps the spaces that it begins with, and its own line ends."""
    csv.field_size_limit(LARGEST)
    with open_text(path, encoding, exact=exact) as file:
        head = list(islice(file, HEAD_ROWS))
        ends = [line if len(line) <= 2 * _LINE_END else line[:_LINE_END] + line[-_LINE_END:] for line in head]
        skipped, separator, width = _find_rows(ends) if no_header else (*_find_header(ends, wanted), 0)
        if not no_header:
            _check_header(path, ends, skipped, separator, wanted)
        quoted = separator != "\t" or _is_quoted(path, encoding, skipped)
        reader = _reader(chain(head[skipped:], file), separator, quoted, exact=exact)
        line = skipped + 1
        try:
            header: list[str] | None = None if no_header else next(reader, [])
            numbers = ["text"] if (width, wanted) == (1, ["text"]) else map(str, range(1, width + 1))
            keys = keys_of(path, numbers if header is None else header, wanted)
            line = skipped + reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells[len(keys) :]):
                    raise csv.Error(
                        f"{len(cells)} cells {'in a table' if no_header else 'under a header'} of {len(keys)}"
                    )
                # Files joined end to end repeat their header.
                if cells != header and (len(cells) == len(keys) or any(cell.strip() for cell in cells)):
                    yield dict(zip(keys, chain(cells, [""] * len(keys)), strict=False))
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            advice = f"put quotes around a cell that holds {separator!r} or a quote, and double the quotes in it"
            raise UserError(f"{path}, line {line}: {error}; {advice}") from None


def _check_header(path: Path, head: list[str], skipped: int, separator: str, wanted: list[str]) -> None:
    """Refuse a table with no header in which a label, such as 1, was taken for the name of the wanted column."""
    header, *rows = list(_reader(head[skipped:], separator, True, strict=False)) or [[""]]
    names, above = [column_key(cell) for cell in header], sum(bool(line.strip()) for line in head[:skipped])
    numbers = [name for name in wanted if name.isdecimal() and name in names]
    is_from_pandas = [name for name in names if name] == [str(each) for each in range(sum(map(bool, names)))]
    if numbers and not is_from_pandas:
        place = names.index(numbers[0])
        if above or any(" " in name for name in names) or any(row[place : place + 1] == numbers[:1] for row in rows):
            raise UserError(f"{path} has no column named {numbers[0]!r}: {NO_HEADER}")
    if above > _LONGEST_TITLE:
        log.warning("Leaving out the first %d lines of %s, which stand above its header", skipped, path)


def _find_rows(lines: list[str]) -> tuple[int, str, int]:
    """The first line, separator and width of a table with no header."""
    skipped = int(bool(lines) and lines[0].lower().startswith("sep="))  # Excel's hint
    fits = []
    for separator in SEPARATORS:
        rows = [row for row in _reader(lines[skipped:], separator, separator != "\t", strict=False) if any(row)]
        width, rows_of_it = (Counter(map(len, rows)).most_common(1) or [(1, 0)])[0]
        if width > 1 and sum(len(row) > 1 for row in rows) >= 0.75 * len(rows):
            fits.append((rows_of_it > 0.8 * len(rows), separator, width))
    return (skipped, *max(fits, key=lambda fit: fit[0])[1:]) if fits else (skipped, "\t", 1)


def _reader(lines: Iterable[str], separator: str, quoted: bool, strict: bool = True, exact: bool = False) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=quoting, strict=strict, skipinitialspace=not exact)


def _find_header(lines: list[str], wanted: list[str]) -> tuple[int, str]:
    """The header's line and separator: the first line with the wanted names or, failing that, as wide as the rows.

    A single column counts as tab-separated, so that bare commas in it stay text.
    """
    splits = [
        (number, separator, [column_key(cell) for cell in next(_reader([line], separator, True, strict=False), [])])
        for number, line in enumerate(lines)
        if line.strip()
        for separator in SEPARATORS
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
        read = _reader(lines[number:], separator, separator != "\t", strict=False)
        rows = [len(row) for row in read if row not in ([], [""])]
        return sum(map(bool, cells)) > 1 and rows.count(len(cells)) > len(rows) * 0.8, -number

    return max(splits[: 20 * len(SEPARATORS)], key=fit)[:2] if splits else (0, "\t")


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
