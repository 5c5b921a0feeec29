"""Sentences with a tag for each word, from CoNLL files, tables of lists or spans, and what their tags mean."""

import operator
import re
from collections.abc import Iterable
from itertools import chain, dropwhile, pairwise
from pathlib import Path

from pretrain.data import column_key
from pretrain.data.read.labelled import LABEL_LISTS, LABELS
from pretrain.errors import UserError
from pretrain.tasks.read import columns, conll
from pretrain.tasks.read.conll import TAG_COLUMNS, WORD_COLUMNS, Sentence
from pretrain.tasks.read.examples import Examples, Splits
from pretrain.tasks.read.label_names import Key, label_key, label_text
from pretrain.tasks.read.spans import read_spans, span_column
from pretrain.tasks.read.tag_spelling import OUTSIDE, marked_as
from pretrain.tasks.read.used_rows import used_rows
from pretrain.tasks.settings import TaskSettings

_SEVERAL = re.compile(r"[|,;+#][BIES]-.")  # as in B-ORG|B-LOC


def looks_tagged(path: Path, settings: TaskSettings) -> bool:
    """Whether a file is one of words and their tags, and not a table of texts."""
    if column := span_column(path, settings):  # beside a label for the whole text, they may be only highlights
        head = columns.first_rows(path, settings)
        labels = set() if settings.label_column else {*LABELS, *LABEL_LISTS} - {column}
        labels -= {"score"} if "_input_hash" in head[0] else set()  # in Prodigy's rows, that is a model's
        return all(row.get(name) in (None, "", []) for name in labels for row in head) or all(
            _list_columns(path, settings)
        )
    if columns.holds_lists(path, settings):
        head = columns.first_rows(path, settings)
        return _list_column(head, map(column_key, settings.text_column or WORD_COLUMNS)) is not None
    layout, rows = conll.read_layout(path, settings)
    filled = [row for row in rows if len(row) == layout.width]
    if layout.width < 2 or len(settings.text_column) > 1 or len(filled) <= 0.9 * sum(map(bool, rows)):
        return False
    try:
        word, tag = conll.columns_of(path, layout, settings)
    except UserError:
        return False
    if max(word, tag) >= layout.width:  # a table whose texts have line breaks
        return False
    if sum(" " in row[word] + row[tag] for row in filled) > len(filled) / 10 and "form" not in layout.names:
        return False
    tags = {row[tag] for row in filled}
    if OUTSIDE in tags and marked_as(tags):
        return True
    # A table too may have one word a row, with an empty row here and there or after every one.
    breaks = sum(not before and bool(row) for before, row in pairwise(dropwhile(operator.not_, rows)))
    has_text_header = "text" in layout.names or any(column_key(cell) in LABELS for cell in filled[0])
    return max(3 if has_text_header else 1, len(filled) / 500) <= breaks <= len(filled) / 1.5 - 1


def read_tagged_sentences(settings: TaskSettings) -> tuple[Splits, bool]:
    """Also whether the tags have prefixes, such as B- and I-. Suffixes become prefixes, as stock pipelines expect."""
    if len(settings.text_column) > 1:
        raise UserError("--task tags takes one --text-column, that of the words")
    read, unaligned = {}, {}
    for name, path in settings.files.items():
        read[name], unaligned[name] = _read(path, settings)
    train, names = settings.files[settings.first], dict(enumerate(settings.tag_names))
    found = set(chain.from_iterable(sentence.tags for sentence in read[settings.first]))
    if not names and all(tag.lstrip("-").isdecimal() for tag in found):
        raise UserError(
            f"the tags of {train} are numbers, which do not tell where an entity begins: "
            "name them in order, as in --tag-names O B-PER I-PER"
        )
    pattern, types = marked_as(settings.tag_names or found), dict[Key, str]()

    def clean(tag: str, where: str) -> str:
        if names:
            if not (tag.isdecimal() and int(tag) in names):
                raise UserError(f"{where}: --tag-names names the numbers 0 to {len(names) - 1}, but a tag is {tag!r}")
            tag = names[int(tag)]
        if not pattern:
            return tag
        if tag.upper() == OUTSIDE:
            return OUTSIDE
        if not (parts := pattern.fullmatch(tag)):
            usual = "B-PER" if pattern.fullmatch("B-PER") else "PER-B"
            raise UserError(f"{where}: the tag {tag[:40]!r} is neither O nor like {usual}, as the others are")
        if _SEVERAL.search(tag):
            raise UserError(f"{where}: {tag[:40]!r} is several tags, but a word can have only one: keep the outer one")
        kind = parts["type"]
        return parts["mark"].upper() + (f"-{types.setdefault(label_key(kind), kind)}" if kind else "")

    splits, cleaned = {}, dict[str, str]()
    for name, sentences in read.items():
        path = settings.files[name]
        unit = "row" if columns.holds_lists(path, settings) or sentences[0].text else "line"
        for sentence in sentences:
            for tag, place in zip(sentence.tags, sentence.places, strict=True):
                if tag not in cleaned:
                    cleaned[tag] = clean(tag, f"{path}, {unit} {place}")
        tags = [[cleaned[tag] for tag in sentence.tags] for sentence in sentences]
        words, texts = [each.words for each in sentences], [each.text for each in sentences if each.text]
        splits[name] = Examples([*words], tags, texts=texts, unaligned=unaligned[name])
    if len({cleaned[tag] for tag in found}) == 1:
        raise UserError(f"every tag in {train} is {found.pop()!r}, so there is nothing to learn; see --label-column")
    if len(found) > max(1000, sum(map(len, splits[settings.first].inputs)) / 10):
        raise UserError(f"{train} has {len(found):,} different tags, too many: name their column with --label-column")
    return splits, bool(pattern)


def _read(path: Path, settings: TaskSettings) -> tuple[list[Sentence], int | None]:
    """Also how many spans do not fit the words, if the file has spans."""
    holds_lists, unaligned = columns.holds_lists(path, settings), None
    if not (holds_lists and all(_list_columns(path, settings))) and (column := span_column(path, settings)):
        sentences, unaligned = read_spans(path, column, settings)
    else:
        sentences = (_read_lists if holds_lists else conll.read_conll)(path, settings)
    if not sentences:
        raise UserError(f"{path} has no examples")
    return sentences, unaligned


def _list_columns(path: Path, settings: TaskSettings) -> tuple[str | None, str | None]:
    """Those of the words and of their tags."""
    head = columns.first_rows(path, settings)
    words = _list_column(head, map(column_key, settings.text_column or WORD_COLUMNS))
    return words, _list_column(head, [column_key(settings.label_column)] if settings.label_column else TAG_COLUMNS)


def _read_lists(path: Path, settings: TaskSettings) -> list[Sentence]:
    words, tags = _list_columns(path, settings)
    if not (words and tags):
        head = columns.first_rows(path, settings)
        what, flag = ("tags", "--label-column") if words else ("words", "--text-column")
        raise columns.unclear(path, columns.names_in(head), f"say which holds the lists of {what}, with {flag}")
    sentences = []
    for number, row in used_rows(path, (words, tags), settings).items():
        lists = row[words] or [], row[tags] or []
        if not all(isinstance(each, list) for each in lists) or len(lists[0]) != len(lists[1]):
            raise UserError(f"{path}, row {number}: {words} and {tags} must be lists of the same length")
        texts = [columns.cell(path, words, each) for each in lists[0]]
        labels = [label_text(path, tags, each) for each in lists[1]]
        if not all(labels):
            raise UserError(f"{path}, row {number}: a word has no tag")
        sentences += [Sentence(texts, labels, [number] * len(texts))] * bool(texts)
    return sentences


def _list_column(head: list[columns.Row], names: Iterable[str]) -> str | None:
    """Of single values, unlike the objects that tools save for tokens and spans."""

    def holds_values(name: str) -> bool:
        lists = [row[name] for row in head if isinstance(row.get(name), list)]
        return bool(lists) and not any(isinstance(each, list | dict) for own in lists for each in own[:1])

    return next(filter(holds_values, names), None)
