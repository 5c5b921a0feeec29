"""Files with a word a line and an empty line after each sentence: CoNLL columns, CoNLL-U, and tables like them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path

from pretrain.data import column_key
from pretrain.data.read.streams import format_suffix, open_text
from pretrain.errors import UserError
from pretrain.tasks.read.tag_spelling import OUTSIDE, is_marked
from pretrain.tasks.read.used_rows import name_unused
from pretrain.tasks.settings import TaskSettings

WORD_COLUMNS = ("tokens", "token", "words", "word", "form", "text")
TAG_COLUMNS = (
    *("ner_tags", "ner_tag", "ner", "tags", "tag", "labels", "label", "entity", "iob", "bio"),
    *("upos", "pos_tags", "pos"),
)
_SENTENCE_COLUMN = re.compile(r"sent(ence)?[ _]?(#|id|idx|no|number)?")
_CONLL_U = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U's ranges and decimals stand for no word of their own
_CHUNK = re.compile(r"[BIES]-[NVP][PC]")  # the phrases that CoNLL-2003 has beside its entities
_HASH = re.compile(r"#+( |$)")
_DOCUMENT_START = "-DOCSTART-"
_HEAD = 2000  # lines that show a file's layout


@dataclass(frozen=True)
class Sentence:
    words: list[str]
    tags: list[str]
    places: list[int]  # of each word: its line, or its row in a table of lists
    text: str = ""  # that the words were cut from, if they were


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
    """Also the first rows below the header, without those that may be comments. An empty line has no cells."""
    with open_text(path, settings.encoding) as file:
        lines = list(islice(file, _HEAD))
    filled = [line for line in lines if line.strip() and not line.lstrip('"').startswith(("#", _DOCUMENT_START))]
    separator = next((mark for mark in "\t,;" if sum(mark in line for line in filled) > 0.8 * len(filled)), None)
    # In CoNLL's own files a quotation mark is a word. Spreadsheets quote it, or every cell.
    is_quoted = separator in (",", ";") or (
        not any(line.startswith(('"\t', '" ')) for line in filled)
        and any(re.match(r'"[^\t]*[^\t]"\t', line) for line in filled)
    )
    rows = list(_split(lines, separator, is_quoted))
    widths = Counter(len(row) for row in rows if row and not row[0].startswith(("#", _DOCUMENT_START)))
    width = max(widths, key=widths.__getitem__, default=0)

    names, first_line = [], 1
    words = {*WORD_COLUMNS, *map(column_key, settings.text_column)}
    tags = {*TAG_COLUMNS, column_key(settings.label_column or "tag")}
    for number, row in enumerate(rows[: 20 * (not settings.no_header)], 1):
        keys = [column_key(cell) for cell in row]
        # Under a name that is not known, a column of tags is told by its first cell being unlike the others.
        heads_tags = number == 1 and len(row) == width > 1 and any(_heads_tags(rows, n) for n in range(width))
        if any(key in words and not key.isdigit() for key in keys) and (tags & set(keys) or heads_tags):
            names, first_line = keys, number + 1
            break
    rows = [row for row in rows[first_line - 1 :] if not (row and row[0].startswith(("#", _DOCUMENT_START)))]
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
    _refuse_other_columns(path, layout, [row for row in head if len(row) == layout.width], word, tag, settings)
    with open_text(path, settings.encoding) as file:
        rows = list(layout.cells(islice(file, layout.first_line - 1, None)))
    known = {row[tag] for row in rows if len(row) == layout.width and not _HASH.match(row[0])}

    sentences, numbered, last_number = [Sentence([], [], [])], sentence_column(layout), ""
    for line, row in enumerate(rows, layout.first_line):
        if not row and numbered is not None:
            continue
        if not row or row[0].startswith(_DOCUMENT_START):
            sentences.append(Sentence([], [], []))
            continue
        if _is_comment(row, layout, tag, known, opens=not sentences[-1].words):
            continue
        if layout.names and [column_key(cell) for cell in row] == layout.names:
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
    used = (word, tag, numbered, 0 if layout.is_numbered else None)
    name_unused(path, [_name(layout, column) for column in range(layout.width) if column not in used])
    return [sentence for sentence in sentences if sentence.words]


def _name(layout: Layout, column: int) -> str:
    """As --text-column and --label-column take it."""
    return "".join(layout.names[column : column + 1]) or str(column + 1)


def _are_tags(cells: Sequence[str]) -> bool:
    marked = sum(is_marked(each) or each in ("B", "I") for each in cells)
    return bool(marked) and marked + cells.count(OUTSIDE) > 0.9 * len(cells)


def _heads_tags(rows: list[list[str]], column: int) -> bool:
    first, *cells = (row[column] for row in rows if len(row) == len(rows[0]))
    return first not in (OUTSIDE, *cells) and not _are_tags([first]) and _are_tags(cells)


def _refuse_other_columns(
    path: Path, layout: Layout, rows: list[list[str]], word: int, tag: int, settings: TaskSettings
) -> None:
    """Ask, if columns that the user did not choose may not be those of the words and of the main tags."""
    if sum(" " in row[word] + row[tag] for row in rows) > 0.8 * len(rows):
        raise UserError(
            f"{path} has a text in each row, and not a word: --task tags takes a word and its tag on each line, "
            "or JSON Lines with lists named tokens and tags"
        )
    if not (settings.label_column or _name(layout, tag).startswith("ner")):
        tagged = {n: cells for n, cells in enumerate(zip(*rows, strict=True)) if _are_tags(cells)}
        entities = [
            n
            for n, cells in tagged.items()
            if sum(bool(_CHUNK.fullmatch(each)) for each in cells) <= sum(map(is_marked, cells)) / 2
        ]
        if others := [_name(layout, n) for n in entities or tagged if n != tag]:
            raise UserError(
                f"{path}: tags would be taken from column {_name(layout, tag)}, but column {others[0]} looks like "
                f"them{' too' * (tag in tagged)}: say which to learn, as in --label-column {others[0]}"
                + ", and name that of the words with --text-column"
                * (word in tagged)
            )
    if not (settings.text_column or layout.names) and layout.width > 2:
        repeats = sum(before[word] == row[word] for before, row in pairwise(rows))
        if repeats > len(rows) / 2:
            raise UserError(
                f"{path}: words would be taken from column {word + 1}, but it repeats {rows[0][word][:40]!r} as if "
                "that named a document: give their column's number, with --text-column"
            )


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


def _is_comment(row: list[str], layout: Layout, tag: int, known: set[str], opens: bool) -> bool:
    """A hashtag or a # with its tag is a word. `known` are other words' tags; `opens` is true before a sentence."""
    if not row[0].startswith("#"):
        return False
    if layout.is_numbered:
        return True
    if len(row) != layout.width:
        return opens or (len(row) > 1 and row[0] == "#") or " " in row[0]  # or else a hashtag that lacks its tag
    is_tag = row[tag] in known or row[tag] in (OUTSIDE, "#", "SYM") or is_marked(row[tag])
    return opens and bool(_HASH.match(row[0])) and not is_tag
