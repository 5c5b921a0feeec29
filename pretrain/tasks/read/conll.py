"""Files with a word a line and an empty line after each sentence: CoNLL columns, CoNLL-U, and tables like them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from pretrain.data import column_key
from pretrain.data.read.streams import format_suffix, open_text
from pretrain.errors import UserError
from pretrain.tasks.settings import TaskSettings

WORD_COLUMNS = ("tokens", "token", "words", "word", "form", "text")
TAG_COLUMNS = (
    *("ner_tags", "ner_tag", "ner", "tags", "tag", "labels", "label", "entity", "iob", "bio"),
    *("upos", "pos_tags", "pos"),
)
_SENTENCE_COLUMN = re.compile(r"sent(ence)?[ _]?(#|id|idx|no|number)?")
_CONLL_U = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U's ranges and decimals stand for no word of their own
_BIO = re.compile(r"O|[BIES]-.+")
_HEAD = 2000  # lines that show a file's layout


@dataclass(frozen=True)
class Sentence:
    words: list[str]
    tags: list[str]
    places: list[int]  # of each word: its line, or its row in a table of lists


@dataclass(frozen=True)
class Layout:
    separator: str | None  # None for any spaces
    is_quoted: bool
    width: int
    names: list[str]  # of the columns, if the file tells them
    first_line: int  # after the header, from 1
    is_numbered: bool  # the first column counts the words

    def cells(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return _split(lines, self.separator, self.is_quoted)


def read_layout(path: Path, settings: TaskSettings) -> tuple[Layout, list[list[str]]]:
    """Also the first rows below the header, without comments. An empty line has no cells."""
    with open_text(path, settings.encoding) as file:
        lines = list(islice(file, _HEAD))
    filled = [line for line in lines if line.strip() and not line.startswith("#")]
    separator = next((mark for mark in "\t,;" if sum(mark in line for line in filled) > 0.8 * len(filled)), None)
    # In CoNLL's own files a quotation mark is a word. Spreadsheets quote it, or every cell.
    is_quoted = separator in (",", ";") or (
        not any(line.startswith(('"\t', '" ')) for line in filled)
        and any(re.match(r'"[^\t]*[^\t]"\t', line) for line in filled)
    )
    rows = list(_split(lines, separator, is_quoted))
    widths = Counter(len(row) for row in rows if row and not row[0].startswith("#"))
    width = max(widths, key=widths.__getitem__, default=0)

    names, first_line = [], 1
    words = {*WORD_COLUMNS, *map(column_key, settings.text_column)}
    tags = {*TAG_COLUMNS, column_key(settings.label_column or "tag")}
    for number, row in enumerate(rows[: 20 * (not settings.no_header)], 1):
        keys = [column_key(cell) for cell in row]
        if any(key in words and not key.isdigit() for key in keys) and tags & set(keys):
            names, first_line = keys, number + 1
            break
    rows = [row for row in rows[first_line - 1 :] if not _is_comment(row, width)]
    firsts = [row[0] for row in rows if row]
    is_numbered = width > 2 and all(map(_WORD_NUMBER.fullmatch, firsts))
    if not names and width == len(_CONLL_U) and (is_numbered or format_suffix(path) == ".conllu"):
        names = _CONLL_U
    return Layout(separator, is_quoted, width, names, first_line, is_numbered), rows


def columns_of(path: Path, layout: Layout, settings: TaskSettings) -> tuple[int, int]:
    """Those of the word and its tag, from 0. By default they are the first and the last."""

    def find(flag: str, given: str | None, usual: tuple[str, ...], default: int) -> int:
        if given is None:
            return next((layout.names.index(name) for name in usual if name in layout.names), default)
        if column_key(given) in layout.names:
            return layout.names.index(column_key(given))
        if given.isdecimal() and 1 <= int(given) <= layout.width:
            return int(given) - 1
        named = f"{', '.join(layout.names)}, or " if layout.names else ""
        raise UserError(f"{flag} {given}: the columns of {path} are {named}1 to {layout.width}")

    word = find("--text-column", next(iter(settings.text_column), None), WORD_COLUMNS, int(layout.is_numbered))
    return word, find("--label-column", settings.label_column, TAG_COLUMNS, layout.width - 1)


def sentence_column(layout: Layout) -> int | None:
    """Tables often number their sentences, in place of empty lines."""
    return next((column for column, name in enumerate(layout.names) if _SENTENCE_COLUMN.fullmatch(name)), None)


def read_conll(path: Path, settings: TaskSettings) -> list[Sentence]:
    layout, head = read_layout(path, settings)
    if not layout.width:
        return []
    word, tag = columns_of(path, layout, settings)
    if word == tag:
        raise UserError(f"{path} must have a word and its tag on each line, in two different columns")
    if not (layout.names or settings.label_column):
        cells = zip(*(row for row in head if len(row) == layout.width), strict=True)
        likely = [n for n, own in enumerate(cells) if sum(bool(_BIO.fullmatch(each)) for each in own) > 0.9 * len(own)]
        if likely and tag not in likely:
            raise UserError(
                f"{path}: tags are taken from the last column, but column {likely[-1] + 1} looks like them: "
                "give --text-column and --label-column by number"
            )
    sentences, numbered, last_number = [Sentence([], [], [])], sentence_column(layout), ""
    with open_text(path, settings.encoding) as file:
        for line, row in enumerate(layout.cells(islice(file, layout.first_line - 1, None)), layout.first_line):
            if _is_comment(row, layout.width) or (row and [column_key(cell) for cell in row] == layout.names):
                continue
            if not row and numbered is not None:
                continue
            if not row or row[0] == "-DOCSTART-":
                sentences.append(Sentence([], [], []))
                continue
            if len(row) != layout.width or not row[tag]:
                problem = f"has {len(row)} of the {layout.width} columns" if len(row) != layout.width else "has no tag"
                raise UserError(f"{path}, line {line}: {' '.join(row)[:40]!r} {problem}")
            if layout.names is _CONLL_U and not row[0].isdecimal():
                continue
            if numbered is not None and row[numbered] not in ("", last_number):
                sentences.append(Sentence([], [], []))
                last_number = row[numbered]
            sentences[-1].words.append(row[word])
            sentences[-1].tags.append(row[tag])
            sentences[-1].places.append(line)
    return [sentence for sentence in sentences if sentence.words]


def _split(lines: Iterable[str], separator: str | None, is_quoted: bool) -> Iterator[list[str]]:
    """One row a line, without its empty last cells."""
    for line in lines:
        if separator is None:
            cells = re.split(r"[ \t]+", line.strip(" \t\n"))
        elif is_quoted and '"' in line:
            cells = list(chain.from_iterable(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        else:
            cells = line.split(separator)
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        yield cells


def _is_comment(row: list[str], width: int) -> bool:
    """A hashtag or a # with its tag is a word."""
    return bool(row) and row[0].startswith("#") and len(row) != width
