"""The text of annotated files, without their tags and labels: CoNLL, fastText, MEDLINE and PubTator."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from pretrain.data.read.streams import open_text
from pretrain.errors import UserError

Documents = Iterator[tuple[str, bool]]  # some text, and whether it ends its document

_ENTITY = re.compile(r"O|[BIESULM]([-_]\S+)?|\S+-[BIES]")
_PART_OF_SPEECH = r"(NN|VB|JJ|RB|PRP)[A-Z$]{0,2}|DT|IN|CC|TO|AT|NOUN|VERB|AD[JPV]|DET|PRON|PROPN|PUNCT|AUX"
_IS_PART_OF_SPEECH = re.compile(_PART_OF_SPEECH).fullmatch
_INLINE_TAG = re.compile(rf"[/_|](?<=\S.)({_PART_OF_SPEECH}|nn[sp]?|vb[dgnz]?|jj|O|[BI]-\w+)(?!\S)")
_HEADER = re.compile(r"(?=.*\b(words?|tokens?|form|text)\b).*(tags?|labels?|ner|pos)\b", re.IGNORECASE)
_NEW_DOCUMENT = ("-DOCSTART-", "# newdoc", "#begin document")
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U's ranges and decimals stand for no word of their own
_HEAD = 2000  # lines that show a file's columns
_LONGEST = 10_000  # words that are held, in a file without empty lines

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__\S+([ \t]+,(?!\S))?[ \t]*")
_FIELD = re.compile(r"([A-Z][A-Z\d ]{3})-(?: |$)")
_TEXT_FIELDS = ("TI", "T1", "AB", "N2")  # title and abstract; T1 and N2 are RIS's other names for them
_PASSAGE = re.compile(r"(\w+)\|[ta]\|")


def is_conll(lines: list[str]) -> bool:
    """Whether each line is a word with its tags, or a comment."""
    widths = {len(line.split()) for line in islice(filter(_is_row, lines), 8)}
    if len(widths) > 3:  # most prose ends here, which is quick
        return False
    filled = list(filter(_is_row, lines))
    rows = _Columns(filled).rows
    if len(rows) < max(3, 0.9 * len(filled) - 1) or len(rows[0]) < 2:
        return False
    if _is_conll_u(rows):
        return True
    if sum(" " in cell for row in rows for cell in row) > 0.1 * len(rows):  # a table of sentences
        return False
    return any(
        ("O" in column and sum(bool(_ENTITY.fullmatch(cell)) for cell in column) >= 0.9 * len(rows))
        or (len(set(column)) > 2 and sum(bool(_IS_PART_OF_SPEECH(cell)) for cell in column) > 0.5 * len(rows))
        for column in zip(*rows, strict=True)
    )


def is_fasttext(text: str) -> bool:
    lines = [line for line in text.split("\n") if line.strip()] if "__label__" in text else []
    return sum(bool(FASTTEXT_LABEL.search(line)) for line in lines) > 0.8 * len(lines)


def has_inline_tags(text: str) -> bool:
    """As in The/DT river/NN."""
    return (count := len(_INLINE_TAG.findall(text))) > 3 and count > 0.3 * len(text.split())


def conll(path: Path, encoding: str) -> Documents:
    """The words of each document that the file marks or, if it marks none, of each sentence."""
    with open_text(path, encoding) as file:
        head = list(islice(file, _HEAD))
        columns, has_documents = _Columns(head), any(line.startswith(_NEW_DOCUMENT) for line in head)
        is_conll_u = _is_conll_u(columns.rows)
        place = 1 if is_conll_u else columns.of_words()
        words: list[str] = []
        text, is_begun = "", False
        for line in chain(head[columns.first :], file, [_NEW_DOCUMENT[0]]):
            is_new = line.startswith(_NEW_DOCUMENT)
            is_break = is_new or not line.strip()
            if words and (is_break or len(words) >= _LONGEST):
                yield " " * is_begun + (text or " ".join(words)), False
                words, text, is_begun = [], "", True
            if is_break:
                if is_begun and (is_new or not has_documents):
                    yield "", True
                    is_begun = False
            elif is_conll_u and line.startswith("# text = "):  # the sentence as it was written
                text = line.removeprefix("# text = ").strip()
            elif len(row := columns.cells(line)) == columns.width:
                is_comment = line.startswith("# ") and not words and not any(map(_ENTITY.fullmatch, row[1:]))
                if not is_comment and (row[0].isdecimal() or not is_conll_u):
                    words.append(row[place])
            elif len(row) > max(place, 1) and not line.startswith("#"):
                words.append(row[place])


def fasttext(path: Path, encoding: str) -> Documents:
    with open_text(path, encoding) as file:
        yield from ((FASTTEXT_LABEL.sub("", line).strip(), True) for line in file if line.strip())


def medline(path: Path, encoding: str) -> Documents:
    """Each record's title and abstract. RIS has the same layout."""
    parts: list[str] = []
    tag = ""
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if field := _FIELD.match(line := line.lstrip("\ufeff")):  # exports that were joined keep their marks
                if field[1] in ("PMID", "TY  ") and tag:
                    yield " ".join(parts), True
                    parts = []
                tag, line = field[1].strip(), line[field.end() :]
            elif line.strip() and not tag:
                raise UserError(f"{path}, line {number} is not a field of a MEDLINE record, such as 'PMID- 1'")
            if tag in _TEXT_FIELDS and line.strip() and not (field and line.strip() in parts):
                parts.append(line.strip())
    if tag:
        yield " ".join(parts), True


def pubtator(path: Path, encoding: str) -> Documents:
    """Each article's title and abstract."""
    parts: list[str] = []
    article = ""
    with open_text(path, encoding) as file:
        for passage in filter(None, map(_PASSAGE.match, file)):
            if passage[1] != article and parts:
                yield " ".join(parts), True
                parts = []
            article = passage[1]
            parts.append(passage.string[passage.end() :].strip())
    if parts:
        yield " ".join(parts), True


class _Columns:
    """The layout of a CoNLL file, from its first lines."""

    def __init__(self, lines: list[str]) -> None:
        filled = [line for line in lines if _is_row(line)]
        self._separator = "\t" if 2 * sum("\t" in line.strip() for line in filled) > len(filled) else " "
        rows = [self.cells(line) for line in filled]
        widths = Counter(map(len, rows))
        self.width = max(widths, key=widths.__getitem__, default=0)
        has_header = bool(filled) and bool(_HEADER.match(filled[0]))
        self.first = lines.index(filled[0]) + 1 if has_header else 0  # the first line below the header
        self.rows = [row for row in rows[has_header:] if len(row) == self.width]

    def cells(self, line: str) -> list[str]:
        return [cell for cell in map(str.strip, line.split(self._separator)) if cell]

    def of_words(self) -> int:
        """The first column that has letters, and neither tags nor a name that repeats on every line."""

        def is_words(column: tuple[str, ...]) -> bool:
            others = sum(bool(_ENTITY.fullmatch(cell) or _WORD_NUMBER.fullmatch(cell)) for cell in column)
            repeats = sum(map(str.__eq__, column, column[1:]))
            return others < 0.9 * len(column) and repeats < 0.5 * len(column)

        return next((place for place, column in enumerate(zip(*self.rows, strict=True)) if is_words(column)), 0)


def _is_row(line: str) -> bool:
    return bool(line.strip()) and not line.startswith(("#", *_NEW_DOCUMENT))


def _is_conll_u(rows: list[list[str]]) -> bool:
    """Ten columns, of which the first counts the words and the seventh names each one's head."""
    return (
        bool(rows)
        and all(
            len(row) == 10 and _WORD_NUMBER.fullmatch(row[0]) and (row[6].isdecimal() or row[6] == "_") for row in rows
        )
        and any("_" in row for row in rows)
    )
