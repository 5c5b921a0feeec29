"""A file's format: from its suffix, else from --data-format, else from the start of its text."""

import csv
import re
from pathlib import Path

from pretrain.config.data import CorpusSettings
from pretrain.data.read.delimited import SEPARATORS, column_key
from pretrain.data.read.streams import format_suffix, open_text, what_it_is
from pretrain.errors import UserError

DELIMITED, JSON, COLUMNAR = ("csv", "tsv"), ("jsonl", "json"), ("parquet", "arrow")
TABLES = (*DELIMITED, *JSON, *COLUMNAR)
HEAD = 1 << 14  # characters that are read to detect a format

_TABLE_SUFFIXES = {f".{name}": name for name in TABLES} | {".ndjson": "jsonl", ".feather": "arrow"}
_SUFFIXES = _TABLE_SUFFIXES | dict.fromkeys((".fasta", ".faa", ".fna"), "fasta")  # .fa is also Persian text
_BEGINNINGS = {
    "jsonl": re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:'),
    "wikiextractor": re.compile(r'<doc id="[^"\n]*"[^\n]* title="'),
    "fasta": re.compile(r"(;.*\n)*>.*\n\s*([A-Z*-]{8,}|[ACGTNacgtn]{8,})\s*?(\n|$)"),
}
_NOT_TEXT = {
    "a MediaWiki dump: extract its articles with wikiextractor": re.compile(r"(<\?xml[^>]*>\s*)?<mediawiki"),
    "a FASTQ file: convert it to FASTA": re.compile(r"@.*\n[ACGTN]{8,}\s*\+"),
}
_FIRST_CELL = re.compile(r'("[^"\n]*"|[^\s,;|"]+)[,;|](?! )')
_COLUMN_NAME = re.compile(r"[\w:#./()-]*( [\w:#./()-]+){0,3}")


def named_format(path: Path, data_format: str | None = None) -> str | None:
    """The format that the suffix or `data_format` names, if any."""
    return _SUFFIXES.get(format_suffix(path), data_format)


def peek_format(path: Path, settings: CorpusSettings) -> str:
    with open_text(path, settings.encoding) as file:
        return format_of_text(path, file.read(HEAD), settings)


def is_json(head: str) -> bool:
    return bool(_BEGINNINGS["jsonl"].match(head.lstrip()))


def format_of_text(path: Path, head: str, settings: CorpusSettings) -> str:
    """The format of a file that begins with `head`. One that is not clearly text or a known format is refused."""
    start = head[:HEAD].replace("\r\n", "\n").lstrip()
    if start.startswith(("WARC/", "version https://git-lfs", "%PDF")) and (cause := what_it_is(path)):
        raise UserError(cause)
    if what := next((what for what, pattern in _NOT_TEXT.items() if pattern.match(start)), None):
        raise UserError(f"{path} is {what}")
    if name := next((name for name, pattern in _BEGINNINGS.items() if pattern.match(start)), None):
        return name
    if settings.no_header:
        return "csv"
    lines = [f"{line}\n" for line in start.split("\n", 40)[:40] if line.strip()]
    is_cut = len(head) >= HEAD or start.count("\n") >= 40
    if start.startswith("```") and lines[-1].strip() == "```":  # a table that was copied with its code fence
        lines.pop()
    if len(lines) > 2 and all(map(is_json, lines[1:])):
        raise UserError(f"{path} is JSON Lines but for its first line: delete that line, or pass --data-format text")
    if _has_column(lines, column_key(settings.text_column), is_cut):
        return "csv"
    if separator := _regular_separator(lines[:-1] if is_cut else lines):
        name = "tsv" if separator == "\t" else "csv"
        raise UserError(
            f"{path} looks like a table, but has no column {settings.text_column!r}: pass --data-format {name} with "
            "--text-column (and --no-header if it has none), or --data-format text"
        )
    return "text"


def _has_column(lines: list[str], column: str, is_cut: bool) -> bool:
    """Whether one of the first lines is a header with this column and others, above rows as wide."""
    for number, line in enumerate(lines[:5]):
        for separator in SEPARATORS if column in line.casefold() else ():
            names = [column_key(cell) for cell in _cells([line], separator)[0]]
            if (
                column in names
                and names != [column, *[""] * (len(names) - 1)]
                and all(map(_COLUMN_NAME.fullmatch, names))
            ):
                rows = _cells(lines[number + 1 :], separator)
                widths = [len(row) for row in (rows[:-1] if is_cut else rows)]
                is_prose = f"{separator} " in line and len(widths) < 5
                if rows and not is_prose and widths.count(len(names)) >= 0.9 * len(widths):
                    return True
    return False


def _regular_separator(lines: list[str]) -> str | None:
    """A separator that gives all lines equally many cells. Commas count only if one follows each first word."""
    if len(lines) >= 2 and all("\t" in line and line[0] != "\t" for line in lines):
        separator = "\t"
    elif len(lines) >= 3 and all(map(_FIRST_CELL.match, lines)) and (first := _FIRST_CELL.match(lines[0])):
        separator = first.group()[-1]
    else:
        return None
    rows = _cells(lines, separator)
    is_filled = sum(bool(cell.strip()) for cell in rows[0]) > 1
    return separator if is_filled and len(set(map(len, rows))) == 1 else None


def _cells(lines: list[str], separator: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=separator))
    except csv.Error:
        return [[""]]
