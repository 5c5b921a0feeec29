"""The files that an argument stood for in the first release. A run with `conventions` 1 keeps exactly these."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

from pretrain.data.read import folders
from pretrain.errors import UserError


def find_paths(pattern: Path, leave_out: Sequence[Path]) -> list[Path]:
    if pattern.exists():
        paths = list(_expand(pattern, named=True))
    else:
        matches = sorted(glob.glob(str(pattern), recursive=True))
        paths = [inner for match in matches for inner in _expand(Path(match), named=False)]
    # What the run has written since it began was not there when it listed its files.
    outputs = [folder.resolve() for folder in leave_out if not pattern.resolve().is_relative_to(folder.resolve())]
    return [path for path in dict.fromkeys(paths) if not any(path.resolve().is_relative_to(each) for each in outputs)]


def _expand(path: Path, named: bool) -> Iterator[Path]:
    if not path.is_dir():
        if not (problem := folders.why_unreadable(path)):
            yield path
        elif named:
            raise UserError(f"{path} is {problem}")
    elif folders.is_unfinished(path):
        if named:
            raise UserError(f"`prepare` has not finished {path}: run it again")
    elif folders.is_corpus(path):
        yield path
    elif (path / "dataset_dict.json").is_file():
        yield from _expand(folders.train_split(path), named)
    elif (files := folders.saved_dataset(path)) is not None:
        yield from files
    else:
        inner = [each for each in sorted(path.iterdir()) if not each.name.startswith((".", "__MACOSX"))]
        prepared = [each for each in inner if each.is_dir() and folders.is_corpus(each)]
        rest = [
            each
            for each in inner
            if not (each in prepared or folders.is_run_or_cache(each) or folders.is_about_the_data(each))
        ]
        for each in rest or prepared * named:
            yield from _expand(each, named=False)
