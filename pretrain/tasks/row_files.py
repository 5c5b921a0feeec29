"""Files of predictions: JSON Lines or, by their suffix, tables that a spreadsheet can open safely."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from pretrain.data.read.delimited import Row
from pretrain.store.files import finite
from pretrain.tasks.results import new_file

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")


class RowFormat:
    """A table has these `columns`, and its cells hold lists as JSON."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._separator, self._columns = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower()), columns

    def header(self) -> str:
        return self._line(self._columns) if self._separator else ""

    def line(self, row: Row) -> str:
        return self._line(map(row.get, self._columns)) if self._separator else f"{_json(row)}\n"

    def _line(self, values: Iterable[Any]) -> str:
        # With its own line end, the writer puts quotes around a cell that holds either half of it.
        csv.writer(text := io.StringIO(), delimiter=self._separator or ",").writerow(map(_cell, values))
        return f"{text.getvalue()[:-2]}\n"


@contextmanager
def new_row_file(path: Path) -> Iterator[TextIO]:
    """Half an emoji, which UTF-8 cannot hold, is written as JSON's escape for it."""
    with new_file(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        yield file


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    first = next(rows := iter(rows))
    layout = RowFormat(path, list(first))
    with new_row_file(path) as file:
        file.write(layout.header())
        file.writelines(map(layout.line, chain([first], rows)))


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list | tuple | dict):
        return _json(value)
    text = "" if value is None or value != value else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip(" ")) else text


def _json(value: Any) -> str:
    """Parquet also has decimals, dates and bytes, which become text."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)
    except ValueError:
        return json.dumps(finite(value), ensure_ascii=False, default=str)
