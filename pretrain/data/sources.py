"""From a --data argument to the files it means."""

import glob
import json
import logging
import mimetypes
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pretrain.data.corpus import MANIFEST, UNFINISHED, is_corpus
from pretrain.data.streams import first_line, format_suffix
from pretrain.errors import UserError

log = logging.getLogger(__name__)

BUILT_IN = "<built-in text>"
_SHARDS = (".hdf5", ".h5")
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar")
_DOCUMENTS = (".pdf", ".doc", ".docx", ".xls", ".xlsx", ".odt", ".ods", ".epub")


class File(NamedTuple):
    """An input, with what shows that it has changed."""

    path: str
    size: int
    stamp: str

    @property
    def is_shard(self) -> bool:
        return Path(self.path).suffix.lower() in _SHARDS

    @property
    def is_prepared(self) -> bool:
        return self.stamp == "prepared"


def built_in() -> File:
    from pydoc_data import topics

    return _describe(Path(topics.__file__))._replace(path=BUILT_IN)


def find_files(argument: str) -> list[File]:
    """The inputs that a file, folder, glob or hub name stands for, in an order that no file system changes."""
    path = Path(argument).expanduser()
    if argument and path.exists():
        paths = list(_expand(path, named=True))
    elif matches := sorted(glob.glob(str(path), recursive=True)) if argument else []:
        paths = [inner for match in matches for inner in _expand(Path(match), named=False)]
    elif argument.startswith("hf:") or (re.fullmatch(r"\w[\w-]*/[\w-]+", argument) and not path.parent.exists()):
        paths = _download(argument)
    else:
        raise UserError(f"{argument or repr(argument)}: no such file or folder")
    files = [_describe(each) for each in dict.fromkeys(paths)]
    if shards := [file for file in files if file.is_shard]:
        # NVIDIA's folders keep "test" shards beside the "training" ones.
        return [file for file in shards if "training" in Path(file.path).name] or shards
    if not any(file.size for file in files):
        raise UserError(f"{argument} is empty" if path.is_file() else f"{argument} holds no text files or tables")
    return files


def _describe(path: Path) -> File:
    if path.is_dir():
        return File(str(path.resolve()), 1, "prepared")
    status = path.stat()
    # Not resolve(): the hub's cache links a name with a suffix to a file without one.
    # The change time also catches a copy that keeps size and modification time.
    return File(os.path.abspath(path), status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


def _expand(path: Path, named: bool) -> Iterator[Path]:
    if not path.is_dir():
        if problem := _why_unreadable(path):
            if named:
                raise UserError(f"{path} is {problem}")
            log.warning("Leaving out %s, which is %s", path, problem)
        else:
            yield path
    elif (path / UNFINISHED).is_dir() and not (path / MANIFEST).exists():
        if named:
            raise UserError(f"`prepare` has not finished {path}: run it again")
        # It may be the output of the `prepare` that is reading the folder around it.
        log.warning("Leaving out %s, which `prepare` has not finished", path)
    elif is_corpus(path):
        yield path
    elif (path / "dataset_dict.json").is_file():
        if not (path / "train").is_dir():
            raise UserError(f"{path} has no train split: name the folder of one of its splits")
        log.info("Reading the train split of %s", path)
        yield from _expand(path / "train", named)
    elif (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        yield from (path / file["filename"] for file in json.loads((path / "state.json").read_bytes())["_data_files"])
    else:
        inner = [each for each in sorted(path.iterdir()) if not each.name.startswith((".", "__MACOSX"))]
        prepared = [each for each in inner if each.is_dir() and is_corpus(each)]
        rest = [each for each in inner if not (each in prepared or _is_ours(each) or _is_about_the_data(each))]
        # Our own output may lie among the user's text, and must not come back as more of it.
        chosen = set(rest or prepared * named)
        for each in inner:
            if each in chosen:
                yield from _expand(each, named=False)
            else:
                log.info("Leaving out %s", each)


def _is_ours(path: Path) -> bool:
    """A cache or a run. A run that is starting has only its lock."""
    if not path.is_dir():
        return False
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


def _download(argument: str) -> list[Path]:
    """The Arrow files of hf:NAME[:CONFIG[:SPLIT]], in the cache of `datasets`, which also serves offline."""
    import datasets

    name, config, split = [*argument.removeprefix("hf:").split(":", 2), "", ""][:3]
    try:
        dataset = datasets.load_dataset(name, config or None, split=split or "train")
    except Exception as error:  # `datasets` passes on the errors of every library under it
        raise UserError(
            f"{argument}: no such file or folder, and the hub did not give it ({first_line(error)})"
        ) from None
    if not re.fullmatch(r"[\w.]*", split):
        raise UserError(f"{argument}: name one whole split")
    return [Path(file["filename"]) for file in dataset.cache_files]
