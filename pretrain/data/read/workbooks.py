"""The table in an Excel workbook, as the CSV text that Excel would save, so that every reader takes it."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from pretrain.errors import UserError, first_line

_LARGEST = 1 << 32  # bytes, once unpacked
_HEAD = 100  # rows that show whether a sheet holds a table


class _Lines(io.RawIOBase):
    """A file of lines that are made as they are read."""

    def __init__(self, lines: Iterator[bytes]) -> None:
        self._lines, self._rest = lines, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or next(self._lines, b"")
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


@contextmanager
def open_workbook(path: Path) -> Iterator[TextIO]:
    import openpyxl

    with _naming_faults(path):
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > _LARGEST:
                raise UserError(f"{path} unpacks to over {_LARGEST >> 30} GiB: save its table as CSV")
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with closing(book):
        with _naming_faults(path):
            sheet = _the_table(path, book.worksheets)
        yield io.TextIOWrapper(io.BufferedReader(_Lines(_lines(path, sheet))), encoding="utf-8")


def _the_table(path: Path, sheets: list[Any]) -> Any:
    """Hidden sheets and notes are passed over."""
    heads = {}
    for sheet in (each for each in sheets if each.sheet_state == "visible"):
        sheet.reset_dimensions()  # some programs state a wrong size, which would cut the table short
        counts = (sum(cell is not None for cell in row) for row in islice(sheet.values, _HEAD))
        heads[sheet] = [count for count in counts if count]
    tables = [sheet for sheet, counts in heads.items() if sum(count > 1 for count in counts) > 1]
    tables = tables or [sheet for sheet, counts in heads.items() if counts] or sheets[:1]
    if len(tables) > 1:
        names = " and ".join(repr(each.title) for each in tables[:2])
        raise UserError(f"{path} has tables in the sheets {names}: hide all sheets but one, or save that one as CSV")
    return tables[0]


def _lines(path: Path, sheet: Any) -> Iterator[bytes]:
    """Each row is as wide as the first ones. A cell further out is a note beside the table, with no header."""
    with _naming_faults(path):
        rows = sheet.iter_rows()
        head = [_cells(row) for row in islice(rows, _HEAD)]
    width = max(map(len, head), default=0)
    while head:
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerows(cells and [*cells, *[""] * width][:width] for cells in head)
        yield text.getvalue().encode()
        with _naming_faults(path):
            head = [_cells(row) for row in islice(rows, _HEAD)]


def _cells(row: Any) -> list[str]:
    cells = [_shown(cell.value, cell.number_format) for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _shown(value: Any, number_format: str | None) -> str:
    """A code such as 0420 may be a number whose format adds the zeros."""
    if type(value) is int and re.fullmatch("0+", number_format or ""):
        return str(value).zfill(len(number_format or ""))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value).replace("_x000D_", "")  # which is how a carriage return is stored


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that openpyxl would not save again
            yield
    except UserError:
        raise
    except Exception as error:  # the ZIP reader, the XML parser and openpyxl share no class
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"cannot read {path} as an Excel workbook: {cause}") from None
