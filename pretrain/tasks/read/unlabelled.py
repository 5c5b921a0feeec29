"""The rows of unlabelled files as they are written, each with the text that a model is to read."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.config.data import CorpusSettings, DataFormat
from pretrain.data import column_key
from pretrain.data.read.delimited import HEAD_ROWS, Row
from pretrain.data.read.documents import RECORDS
from pretrain.data.read.formats import DELIMITED, TABLES, format_of_tsv, named_format, peek_format
from pretrain.data.read.labelled import OF_SEARCH, TEXTS, WORD_LISTS, holds_squad, squad_questions
from pretrain.data.read.streams import open_text, what_it_is, without_surrogates
from pretrain.data.read.tables import rows_as_written
from pretrain.data.read.text_files import files_in, whole_text
from pretrain.errors import UserError
from pretrain.tasks.read.answers import CONTEXTS, QUESTIONS
from pretrain.tasks.read.columns import IDS, items, names_in, quoted, unclear
from pretrain.tasks.read.columns import number as as_number

LONGEST = 10_000_000  # characters in a row's text, all of which are tokenized at once
_NAMES_OF_TEXT = ("text", "sentence", "review", "comment", "body", "content", "tweet", "message", "document", "query")
_COUNTS = {1: "one text", 2: "a pair of texts"}


class Reading(NamedTuple):
    """The flags that say how to read the files."""

    text_column: tuple[str, ...]
    no_header: bool
    data_format: DataFormat | None
    encoding: str


class Example(NamedTuple):
    row: Row
    texts: Sequence[str]  # a text, a pair, or a list of words. Empty if the row has no text


class UnlabelledRows:
    """One file or folder. `trained_on` has the text columns that the model was fine-tuned with, if they are known."""

    def __init__(self, path: Path, task: str, trained_on: Sequence[str], settings: Reading) -> None:
        self.path, self._settings = path.expanduser(), settings
        self._header, self._usual_names = list(settings.text_column), (*trained_on, *_NAMES_OF_TEXT)
        if not (self.path.is_file() or self.path.is_dir()):
            raise UserError(f"--data {path}: {'a pipe cannot be read twice' if self.path.exists() else 'no such file'}")
        self._kind = "folder" if self.path.is_dir() else self._format()
        head = self._head()
        self.columns = self._text_columns(head, task, trained_on) if head else ()
        cells = (value for row in head for name, value in row.items() if column_key(name) in self.columns)
        self.has_words = task == "tags" and any(isinstance(self._listed(each), list) for each in cells)
        self._needs_all = self.columns in (*TEXTS, *OF_SEARCH) or task == "answers"  # but a body needs no title

    def __iter__(self) -> Iterator[Example]:
        for number, row in enumerate(self._rows(), 1):
            keyed = {column_key(name): value for name, value in row.items()}
            cells = [keyed.get(name) for name in self.columns]
            texts = (
                self._words(self._listed(cells[0]), number)
                if self.has_words
                else [self._text(each, number) for each in cells]
            )
            if sum(map(len, texts)) > LONGEST:
                raise UserError(f"{self.path}, row {number} has over {LONGEST:,} characters: split it into rows")
            is_filled = self.has_words or (all if self._needs_all else any)(text.strip() for text in texts)
            yield Example(row, texts if is_filled else ())

    def _format(self) -> str:
        own = self._settings
        given = {name: getattr(own, name) for name in ("encoding", "no_header", "data_format")}
        reading = CorpusSettings(**given, text_column=next(iter(own.text_column), "text"))
        kind = named_format(self.path, own.data_format) or peek_format(self.path, reading)
        return format_of_tsv(self.path, reading) if kind == "tsv" else kind

    def _rows(self) -> Iterator[Row]:
        path, own = self.path, self._settings
        if self._kind == "folder":
            return (
                {"file": each.relative_to(path).as_posix(), "text": whole_text(each, own.encoding, exact=True)}
                for each in files_in(path)
            )
        if self._kind not in TABLES:
            return ({"text": text} for text in _documents(path, self._kind, own.encoding))
        rows = rows_as_written(path, self._header, own.encoding, self._kind, own.no_header)
        if self._kind in DELIMITED:
            return (row for row in rows if len(row) == 1 or any(map(str.strip, row.values())))
        head = list(islice(rows, 1))
        return squad_questions(path, chain(head, rows)) if head and holds_squad(head) else chain(head, rows)

    def _head(self) -> list[Row]:
        """The first rows. A table of one column has only a usual name to tell its header from a title or a text."""
        if self._kind in DELIMITED and not (self._header or self._settings.no_header):
            with open_text(self.path, self._settings.encoding) as file:
                lines = [column_key(line.strip().strip('"')) for line in islice(filter(str.strip, file), 5)]
            if lines[:1] == ["text"] or len(next(self._rows(), ())) == 1:
                self._header = [name for name in lines if name in self._usual_names][:1]
        return list(islice(self._rows(), HEAD_ROWS))

    def _text_columns(self, head: Sequence[Row], task: str, trained_on: Sequence[str]) -> tuple[str, ...]:
        present = list(dict.fromkeys(map(column_key, names_in(head))))
        counts = {"answers": (2,), "tags": (1,), "search": (1,)}.get(task, (len(trained_on),) if trained_on else (1, 2))
        if given := tuple(map(column_key, self._settings.text_column)):
            if absent := [name for name in given if name not in present]:
                raise unclear(self.path, present, f"none is {absent[0]!r}, which --text-column names")
            if len(given) not in counts:
                raise UserError(f"--text-column names {quoted(given)}, but the model reads {_COUNTS[counts[0]]}")
            return given
        usual: list[tuple[str, ...]] = [tuple(trained_on), *TEXTS, *OF_SEARCH]
        if task == "answers":
            usual = [(question, context) for question in QUESTIONS for context in CONTEXTS]
        if task == "tags":
            usual += [(name,) for name in WORD_LISTS]
        if names := next((names for names in usual if len(names) in counts and set(names) <= set(present)), None):
            return names
        free = [name for name in present if name not in IDS]
        has_header = len(present) > 1 or self._kind not in DELIMITED or self._header or self._settings.no_header
        cells = (str(value) for row in head for name, value in row.items() if column_key(name) in free and value)
        if 1 in counts and len(free) == 1 and has_header and None in map(as_number, cells):
            return (free[0],)
        which = f"the model reads {_COUNTS[counts[0]]}, so name {'it' if counts[0] == 1 else 'both'} with --text-column"
        may_lack_header = self._kind in DELIMITED and not self._settings.no_header
        raise unclear(self.path, present, which + "; if its first row is data, pass --no-header" * may_lack_header)

    def _text(self, value: Any, number: int) -> str:
        if not isinstance(value, str | int | float | None):
            raise UserError(f"{self.path}, row {number} has {value!r:.40} in place of a text: see --text-column")
        return "" if value is None or value != value else without_surrogates(str(value))

    def _listed(self, value: Any) -> Any:
        """A table of text writes a list of words out."""
        is_written = isinstance(value, str) and self.columns[0] in WORD_LISTS and value.lstrip()[:1] in ("[", "")
        return items(value) if is_written else value

    def _words(self, value: Any, number: int) -> list[str]:
        if not isinstance(value, list | None):
            raise UserError(f"{self.path}, row {number} has {value!r:.40}, where other rows have a list of words")
        return [self._text(word, number).strip() for word in value or ()]


def _documents(path: Path, kind: str, encoding: str) -> Iterator[str]:
    """Each line of a text file that is not empty, or each record of a format such as FASTA."""
    if kind == "text":
        with open_text(path, encoding) as file:
            while line := file.readline(LONGEST + 2):
                if line.count("\0") > len(line) / 10:
                    raise UserError(what_it_is(path) or f"{path} is not {encoding} text: see --encoding")
                yield from [line.rstrip("\n")] * bool(line.strip())
        return
    parts = []
    for text, ends in RECORDS[kind](path, encoding):
        parts.append(text)
        if ends:
            yield "".join(parts)
            parts = []
