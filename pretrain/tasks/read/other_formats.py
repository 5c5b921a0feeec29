"""Labelled data in forms that no task reads. Each is named, so that it cannot pass for a table or a CoNLL file."""

import re
from pathlib import Path

from pretrain.data.read.streams import open_text
from pretrain.errors import UserError
from pretrain.tasks.read.columns import holds_lists
from pretrain.tasks.settings import TaskSettings

_TABLE = "give a table with the columns text and label"
_BEGINNINGS = {
    f"has fastText's lines, which are not read: {_TABLE}": re.compile(r"__label__\S+ +[^\s,]"),
    "has brat's spans of characters, which are not read: give a CoNLL file, with a word and its tag on each line": (
        re.compile(r"T\d+\t\S+ \d+ [\d ;]+\t")
    ),
}


def refuse_other_formats(path: Path, settings: TaskSettings) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder, and only BEIR's are read: {_TABLE}, or a CoNLL file")
    if not holds_lists(path):
        with open_text(path, settings.encoding) as file:
            start = file.read(1000).lstrip()
        if cause := next((cause for cause, pattern in _BEGINNINGS.items() if pattern.match(start)), None):
            raise UserError(f"{path} {cause}")
