"""Listing the files under a folder or a glob, each once, with a warning about those that are left out."""

import glob
import logging
import mimetypes
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from pretrain import units
from pretrain.data.read.streams import format_suffix, read_json_object
from pretrain.errors import UserError
from pretrain.store.files import WEIGHT_FILES

log = logging.getLogger(__name__)

FORMAT, MANIFEST = "pretrain-corpus", "manifest.json"  # these mark a prepared corpus
UNFINISHED = ".partial"  # the folder in which `prepare` works
CACHE_ENTRY = re.compile(r"\.?[0-9a-f]{32}(\.partial)?")
_CACHE_FOLDERS = ("corpora", "tokenizers", "indices", "shards")
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar")
_DOCUMENTS = (".pdf", ".doc", ".docx", ".xls", ".xlsx", ".odt", ".ods", ".epub")
# Some of these also name a language, as in europarl.pt, so the content decides.
_MAY_BE_BINARY = re.compile(
    r"\.(pyc|so|o|a|dll|exe|whl|jar|bin|np[yz]|pth?|ckpt|safetensors|onnx|pkl|pickle|db|sqlite|pptx)"
)
_WEIGHTS = (*WEIGHT_FILES, "model.onnx")
_NAMED = 10  # in a warning
_COUNTED = 10_000  # files of a folder that is left out


class Listing:
    """The inputs that one argument names, and the files that it leaves out."""

    def __init__(self, leave_out: Iterable[Path]) -> None:
        self.paths: list[Path] = []
        self.left_out: dict[Path, str] = {}  # with the reason
        self._own = {os.path.realpath(folder) for folder in leave_out}
        self._walked: set[str] = set()

    def add(self, path: Path, named: bool) -> None:
        if not path.is_dir():
            problem = _why_unreadable(path) or (None if named else _why_binary(path))
            if problem and named:
                raise UserError(f"{path} is {problem}")
            if problem:
                self.left_out[path] = problem
            else:
                self.paths.append(path)
            return
        if (real := os.path.realpath(path)) in self._walked:  # by another link, or in a loop of them
            return
        self._walked.add(real)
        if (path / UNFINISHED).is_dir() and not (path / MANIFEST).exists():
            if named:
                raise UserError(f"`prepare` has not finished {path}: run it again")
            self.left_out[path] = "which `prepare` has not finished"
        elif is_corpus(path):
            self.paths.append(path)
        elif (path / "dataset_dict.json").is_file():
            if not (path / "train").is_dir():
                raise UserError(f"{path} has no train split: name the folder of one of its splits")
            self.add(path / "train", named)
            self.left_out |= {
                each: "not the train split" for each in path.iterdir() if each.is_dir() and each.name != "train"
            }
        elif (files := _saved_dataset(path)) is not None:
            self.paths += files
        elif real in self._own:
            raise UserError(
                f"{path} is both --data and --output-dir: choose another --output-dir, such as one inside it"
            )
        else:
            for each in sorted(path.iterdir()):
                if each.name.startswith((".", "__MACOSX")):
                    self.left_out[each] = "hidden"
                elif _is_about_the_data(each):
                    self.left_out[each] = "about the data"
                elif self._admits(each):
                    self.add(each, named=False)

    def add_pattern(self, pattern: Path) -> bool:
        """Whether anything matches."""
        matches = sorted(set(self._matches(Path(), pattern.parts, set())), key=str)
        for match in matches:
            self.add(match, named=False)
        return bool(matches)

    def report(self, argument: str) -> None:
        read = set(self.paths)
        sizes = {path: _sizes(path) for path in self.left_out if path not in read}
        if not sizes:
            return
        largest = sorted(sizes, key=lambda path: (-sum(sizes[path]), path))
        names = "; ".join(f"{path} ({self.left_out[path]})" for path in largest[:_NAMED])
        count, size = sum(map(len, sizes.values())), sum(map(sum, sizes.values()))
        at_least = "at least " * any(len(each) == _COUNTED for each in sizes.values())
        total = size + sum(sum(_sizes(each)) for each in read)
        amount = f"{at_least}{units.counted(count, 'file')} ({_bytes(size)} of {_bytes(total)})"
        more = f"; and {len(sizes) - _NAMED:,} more" if len(sizes) > _NAMED else ""
        log.warning("Leaving out %s of %s: %s%s", amount, argument, names, more)

    def _matches(self, base: Path, parts: tuple[str, ...], walked: set[tuple[str, int]]) -> Iterator[Path]:
        """Unlike Python's and fsspec's globs, this finds a folder that is really named proj[1]. Links cannot loop."""
        if parts in ((), ("**",)):
            yield base
        elif os.path.lexists(base / parts[0]):
            yield from self._matches(base / parts[0], parts[1:], walked)
        elif (place := (os.path.realpath(base), len(parts))) not in walked and not is_corpus(base):
            walked.add(place)
            is_deep = parts[0] == "**"
            if is_deep:
                yield from self._matches(base, parts[1:], walked)
            for name in sorted(glob.glob("*/" if is_deep else parts[0], root_dir=base)):
                if self._admits(base / name):
                    yield from self._matches(base / name, parts if is_deep else parts[1:], walked)

    def _admits(self, path: Path) -> bool:
        """False for a run, a cache or a model, which may lie among the user's text and must not be read as text."""
        if not path.is_dir():
            return True
        if path.name == "__pycache__":
            self.left_out[path] = "compiled Python"
        elif os.path.realpath(path) in self._own or is_cache_entry(path) or _is_run_or_cache(path):
            log.info("Leaving out %s, which is output or a cache", path)
        elif (path / "config.json").is_file() and any((path / name).is_file() for name in _WEIGHTS):
            self.left_out[path] = "a model"
        else:
            return True
        return False


def is_corpus(folder: Path) -> bool:
    try:
        return bool(read_json_object(folder / MANIFEST)["format"] == FORMAT)
    except (OSError, UserError, KeyError):
        return (folder / "tokens.bin").is_file() and (folder / "documents.bin").is_file()


def is_cache_entry(folder: Path) -> bool:
    return folder.parent.name in _CACHE_FOLDERS and bool(CACHE_ENTRY.fullmatch(folder.name))


def _saved_dataset(folder: Path) -> list[Path] | None:
    """The Arrow files, if `save_to_disk` of `datasets` wrote this folder."""
    if not ((state := folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return None
    try:
        return [folder / file["filename"] for file in read_json_object(state)["_data_files"]]
    except (KeyError, TypeError):
        raise UserError(f"{state} does not list the files of a saved dataset") from None


def _is_run_or_cache(path: Path) -> bool:
    """A run that is starting has only its lock."""
    if (lock := path / "lock").is_file() and lock.stat().st_size < 4096 and b'"beat": ' in lock.read_bytes():
        return True
    return (path / "CACHEDIR.TAG").exists() or ((path / "status.json").exists() and (path / "config.yaml").exists())


def _is_about_the_data(path: Path) -> bool:
    is_notice = path.stem.upper() in ("README", "LICENSE", "LICENCE") and path.is_file()
    return is_notice or path.name.lower() in ("thumbs.db", "desktop.ini")


def _why_unreadable(path: Path) -> str | None:
    suffix = format_suffix(path)
    if not path.is_file():
        return "not a regular file: the data is read more than once, so save it to one"
    if suffix in _ARCHIVES:
        return "an archive: unpack it first"
    if suffix in _DOCUMENTS or mimetypes.types_map.get(suffix, "").startswith(("image/", "audio/", "video/")):
        return "not plain text: save its text as .txt, .csv or .jsonl"
    return None


def _why_binary(path: Path) -> str | None:
    if _MAY_BE_BINARY.fullmatch(path.suffix.lower()):
        with path.open("rb") as file:
            if b"\0" in file.read(1024):
                return "binary"
    return None


def _sizes(path: Path) -> list[int]:
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names) if path.is_dir() else [path]
    return [os.path.getsize(each) if os.path.isfile(each) else 0 for each in islice(files, _COUNTED)]


def _bytes(size: int) -> str:
    return units.counted(size, "byte") if size < 10_000 else units.size(size)
