"""Documents of any format and any size, as a stream of short fragments."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pretrain.config.data import CorpusSettings
from pretrain.data.sources import BUILT_IN, File
from pretrain.data.streams import BLOCK, format_suffix, open_text
from pretrain.data.tables import TABLE_SUFFIXES, read_table
from pretrain.errors import UserError

Fragment = tuple[str, bool]  # some text, and whether it ends its document

_FRAGMENT = 4096  # characters; `tokenizers` spreads texts over threads, and is slow on long ones
_BREAKS = {"blank-line": re.compile(r"\n\s*\n"), "line": re.compile(r"\n\s*"), "file": re.compile(r"(?!)")}
_UP_TO_PUNCTUATION = re.compile(r".*[。、，！？；.,;!?]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_fragments(files: Iterable[File], settings: CorpusSettings) -> Iterator[Fragment]:
    """Text with each run of whitespace made one space, cut where that does not change its tokens.

    The fragments depend on the documents alone, not on their format. An empty row of a table is an empty fragment.
    """
    for file in files:
        path = Path(file.path)
        if file.path == BUILT_IN:
            yield from _cut((text, True) for text in _built_in_documents())
        elif format_suffix(path) in TABLE_SUFFIXES:
            yield from _cut(_rows(path, settings), keep_empty=True)
        else:
            yield from _cut(_plain_text(path, settings))


def in_batches(fragments: Iterable[Fragment], characters: int) -> Iterator[list[Fragment]]:
    batch, size = [], 0
    for fragment in fragments:
        batch.append(fragment)
        size += len(fragment[0]) + 16  # a fragment takes memory however short it is
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def in_groups(files: Sequence[File], size: int) -> list[list[File]]:
    """Runs of consecutive files that hold at least `size` bytes, but for the last."""
    groups: list[list[File]] = []
    held = size
    for file in files:
        if held >= size:
            groups.append([])
            held = 0
        groups[-1].append(file)
        held += file.size
    return groups


def _cut(pieces: Iterable[Fragment], keep_empty: bool = False) -> Iterator[Fragment]:
    held, begun = "", False
    for piece, ends in pieces:
        raw = held + piece
        text = " ".join(raw.split())
        if begun and text and raw[0].isspace():
            text = " " + text  # byte-level vocabularies put the space into the next word's token
        start = 0
        while len(text) - start > _FRAGMENT:
            stop = text.rfind(" ", start + 1, start + _FRAGMENT)
            if stop < 0:  # Chinese and Japanese have no spaces
                clause = _UP_TO_PUNCTUATION.match(text, start, start + _FRAGMENT)
                stop = clause.end() if clause else start + _FRAGMENT
            yield text[start:stop], False
            start, begun = stop, True
        if ends:
            if text or begun or keep_empty:
                yield text[start:], True
            held, begun = "", False
        else:
            held = text[start:] + (" " if raw[-1:].isspace() else "")


def _plain_text(path: Path, settings: CorpusSettings) -> Iterator[Fragment]:
    with open_text(path, settings.encoding) as file:
        space = ""
        while block := file.read(BLOCK):
            if block.count("\0") > len(block) / 10:  # valid UTF-8, but really UTF-16 or not text at all
                raise UserError(
                    f"{path} is not {settings.encoding} text: name its encoding, such as --encoding utf-16-le"
                )
            # Whitespace at a block's end waits for the next, with which it may make a break.
            block = space + block
            text = block.rstrip()
            space = block[len(text) :]
            space = "\n" * min(space.count("\n"), 2) or space[:1]
            *whole, rest = _BREAKS[settings.document_break].split(text)
            for document in whole:
                yield document, True
            yield rest, False
    yield "", True


def _rows(path: Path, settings: CorpusSettings) -> Iterator[Fragment]:
    for number, row in enumerate(read_table(path, [settings.text_column], settings.encoding, "--text-column"), 1):
        (value,) = row.values()
        if isinstance(value, list) and all(isinstance(each, str | None) for each in value):
            value = " ".join(filter(None, value))
        elif value is None or value != value:  # pandas writes NaN for a missing text
            value = ""
        elif isinstance(value, int | float):
            value = str(value)
        elif not isinstance(value, str):
            raise UserError(f"{path}, row {number}: column {settings.text_column!r} holds {value!r:.40}, not text")
        if not value.isascii():
            value = _SURROGATE.sub("\ufffd", value)  # half an emoji, which JSON can hold and UTF-8 cannot
        for start in range(0, len(value) or 1, BLOCK):
            yield value[start : start + BLOCK], start + BLOCK >= len(value)


def _built_in_documents() -> Iterator[str]:
    """Python's language reference. Its topics overlap, and a repeated paragraph would leak into the held-out text."""
    from pydoc_data.topics import topics

    seen = set()
    for _, topic in sorted(topics.items()):
        fresh = []
        # Rules under headings and around tables are not English, and would be too easy to predict.
        for paragraph in _BREAKS["blank-line"].split(re.sub(r"[-=*+~^]{4,}", " ", topic)):
            if (words := " ".join(paragraph.split())) not in seen:
                seen.add(words)
                fresh.append(words)
        yield " ".join(fresh)
