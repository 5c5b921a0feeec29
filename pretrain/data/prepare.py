"""Tokenizing into a folder of the user's choice."""

import logging
import shutil
from pathlib import Path

from pretrain.config.data import CorpusSettings
from pretrain.data.build import build_corpus, corpus_key
from pretrain.data.corpus import MANIFEST, UNFINISHED, Corpus, is_corpus
from pretrain.data.inputs import cache_folder, find_tokenizer, list_files, merged
from pretrain.data.sources import File
from pretrain.data.tokenizer_files import load_tokenizer
from pretrain.errors import UserError
from pretrain.files import sync
from pretrain.parallel import Group

log = logging.getLogger(__name__)


def prepare(settings: CorpusSettings, folder: Path, group: Group) -> None:
    """Collective. Resumes an earlier attempt, and never replaces a finished corpus, which a run may be using."""
    files = merged(list_files(settings.data, group))
    if ready := [file for file in files if file.is_prepared or file.is_shard]:
        raise UserError(f"{ready[0].path} is already tokenized: give it to training as --data")
    if group.on_root(lambda: _is_done(files, settings, folder)):
        log.info("%s is up to date", folder)
        return
    work = folder / UNFINISHED
    tokenizer = find_tokenizer(files, settings, cache_folder(settings, group) if settings.cache_dir else work, group)
    built = work / corpus_key(files, settings, tokenizer)
    build_corpus(built, files, settings, tokenizer, group)
    group.on_root(lambda: _move_in(built, folder))


def _is_done(files: list[File], settings: CorpusSettings, folder: Path) -> bool:
    if (folder / MANIFEST).exists() and is_corpus(folder):
        tokenizer = load_tokenizer(settings.tokenizer or folder, settings.cased)
        if Corpus(folder).manifest["inputs"] != corpus_key(files, settings, tokenizer):
            raise UserError(
                f"{folder} holds a corpus prepared from other files or settings, or the files have changed since: "
                "delete it or choose another --output-dir"
            )
        shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
        return True
    if folder.exists() and not (folder / UNFINISHED).exists():
        others = (each for each in folder.iterdir() if each.suffix not in (".log", ".out", ".err"))
        if other := next((each for each in others if not each.name.startswith(".")), None):
            raise UserError(f"{folder} already holds {other.name}: choose an empty or new --output-dir")
    (folder / UNFINISHED).mkdir(parents=True, exist_ok=True)
    return False


def _move_in(built: Path, folder: Path) -> None:
    """`folder` may be a mount point, so it is filled, not replaced. The manifest comes last, and marks it whole."""
    for path in sorted(built.iterdir(), key=lambda path: path.name == MANIFEST):
        if path.is_dir():
            shutil.rmtree(folder / path.name, ignore_errors=True)
        path.replace(folder / path.name)
        sync(folder)
    shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
