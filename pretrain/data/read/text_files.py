"""A folder in which each file is one text."""

from pathlib import Path

from pretrain.data.read.formats import named_format
from pretrain.data.read.streams import open_text
from pretrain.errors import UserError

_OF_THE_SYSTEM = ("thumbs.db", "desktop.ini", "__macosx")


def is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name.casefold() not in _OF_THE_SYSTEM


def files_in(folder: Path) -> list[Path]:
    """At any depth, in the order of their names, without hidden ones."""
    found = []
    for path in filter(is_visible, sorted(folder.iterdir())):
        is_loop = path.is_symlink() and folder.resolve().is_relative_to(path.resolve())
        found += [] if is_loop else files_in(path) if path.is_dir() else [path]
    return found


def whole_text(path: Path, encoding: str, exact: bool = False) -> str:
    if named_format(path):
        raise UserError(f"{path} is a table, and a folder is read as one text a file: name the table itself")
    with open_text(path, encoding, exact=exact) as file:
        return file.read()
