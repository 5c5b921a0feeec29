"""Tokenizing into a folder of the user's choice."""

import logging
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path

from pretrain.config.data import CorpusSettings
from pretrain.config.phases import without
from pretrain.data.cache import cache_folder
from pretrain.data.checksums import check_if_small
from pretrain.data.corpus.build import READING_RULES, build_corpus, inputs_key
from pretrain.data.corpus.storage import Corpus
from pretrain.data.idle_settings import check_reading, check_tokenizer
from pretrain.data.read.find_files import File, merged, training_files
from pretrain.data.read.folders import CACHE_ENTRY, MANIFEST, UNFINISHED, is_corpus
from pretrain.data.tokenize.choose import find_tokenizer
from pretrain.data.tokenize.loading import load_tokenizer
from pretrain.data.tokenize.train_vocabulary import type_to_train
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.store.files import sync
from pretrain.store.lock import locked

log = logging.getLogger(__name__)

_WRITTEN = ("tokens.bin", "documents.bin", "hashes.bin", "counts.bin", "checksums.bin", "tokenizer", MANIFEST)
_MOVING = "moving-in"  # a marker in the working folder: the `_WRITTEN` files in the output folder are from our move
_LOGS = (".log", ".out", ".err")


def prepare(settings: CorpusSettings, folder: Path, group: Group) -> None:
    """Collective. Resumes an earlier attempt, and never replaces a finished corpus, which a run may be using."""
    if rules := group.on_root(lambda: _rules_if_finished(folder)):
        settings = settings.model_copy(update=without(rules, *settings.model_fields_set))
    files = merged(training_files(settings, group, [folder]))
    if ready := [file for file in files if file.is_prepared or file.is_shard]:
        raise UserError(f"{ready[0].path} is already tokenized: give it to training as --data")
    group.on_root(lambda: check_reading(files, settings, settings.model_fields_set))
    with nullcontext() if rules else locked(folder, group):  # a finished folder may be read-only
        if group.on_root(lambda: _is_done(files, settings, folder)):
            log.info("%s is up to date", folder)
        else:
            _build(files, settings, folder, group)


def _build(files: list[File], settings: CorpusSettings, folder: Path, group: Group) -> None:
    work = folder / UNFINISHED
    tokenizer = find_tokenizer(
        files, settings, cache_folder(settings.cache_dir, group) if settings.cache_dir else work, group
    )
    check_tokenizer(files, tokenizer, settings, settings.model_fields_set)
    built = work / inputs_key(files, settings, tokenizer)
    build_corpus(built, files, settings, tokenizer, group)
    group.on_root(lambda: _move_in(built, folder))


def _is_finished(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and is_corpus(folder)


def _rules_if_finished(folder: Path) -> dict[str, bool]:
    """The command that made a corpus finds it up to date, whatever the defaults have become since."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file: choose an empty or new --output-dir")
    return {name: Corpus(folder).manifest[name] for name in READING_RULES} if _is_finished(folder) else {}


def _is_done(files: list[File], settings: CorpusSettings, folder: Path) -> bool:
    work = folder / UNFINISHED
    if _is_finished(folder):
        corpus = Corpus(folder)
        check_if_small([corpus.arrays])
        corpus.check_tokenizer_files()
        tokenizer = load_tokenizer(settings.tokenizer or folder, settings.cased)
        is_same_type = settings.tokenizer or type_to_train(files, settings) == tokenizer.model_type
        inputs = inputs_key(files, settings, tokenizer, corpus.manifest["readers"])
        if corpus.manifest["inputs"] != inputs or not is_same_type:
            raise UserError(
                f"{folder} holds a corpus prepared from other files or settings, or the files have changed since: "
                "delete it or choose another --output-dir"
            )
        _clear(work)
        return True
    if other := _in_the_way(folder):
        raise UserError(f"{folder} already holds {other}: choose an empty or new --output-dir")
    work.mkdir(parents=True, exist_ok=True)
    return False


def _in_the_way(folder: Path) -> str | None:
    """The name of a user's file that `prepare` would replace, or that shows that the folder has another use."""
    work = folder / UNFINISHED
    names = sorted(each.name for each in folder.iterdir()) if folder.exists() else []
    if UNFINISHED not in names:
        return next((name for name in names if not (name.startswith(".") or name.endswith(_LOGS))), None)
    if work.is_symlink() or not work.is_dir() or (any(work.iterdir()) and not any(map(_is_our_work, work.iterdir()))):
        return UNFINISHED
    return None if (work / _MOVING).exists() else next((name for name in names if name in _WRITTEN), None)


def _is_our_work(path: Path) -> bool:
    return path.name in ("tokenizers", _MOVING) or bool(CACHE_ENTRY.fullmatch(path.name))


def _clear(work: Path) -> None:
    if work.is_dir() and not work.is_symlink():
        for path in filter(_is_our_work, list(work.iterdir())):
            shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            work.rmdir()


def _move_in(built: Path, folder: Path) -> None:
    """`folder` may be a mount point, so it is filled, not replaced. The manifest comes last, and marks it whole."""
    if other := _in_the_way(folder):
        raise UserError(f"{folder} now holds {other}: move that away, and run the command again")
    (folder / UNFINISHED / _MOVING).mkdir(exist_ok=True)
    for name in _WRITTEN:
        if (built / name).is_dir():
            shutil.rmtree(folder / name, ignore_errors=True)
        (built / name).replace(folder / name)
        sync(folder)
    _clear(folder / UNFINISHED)
