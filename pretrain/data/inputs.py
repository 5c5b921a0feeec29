"""From the settings to open corpora and their tokenizer. Rank 0 decides, so that all ranks agree."""

import logging
import os
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from pretrain.config.data import CorpusSettings
from pretrain.data.arrays import digest
from pretrain.data.build import build_corpus, corpus_key, reading_key
from pretrain.data.corpus import Corpus
from pretrain.data.sources import File, built_in, find_files
from pretrain.data.store import build_once, open_cache
from pretrain.data.tokenizer import Tokenizer
from pretrain.data.tokenizer_files import load_tokenizer
from pretrain.data.vocabulary import train_tokenizer
from pretrain.errors import UserError
from pretrain.parallel import Group

log = logging.getLogger(__name__)

T = TypeVar("T")


def list_files(arguments: Sequence[str], group: Group) -> list[list[File]]:
    """Collective. The inputs of each argument or, with none, the built-in text."""
    found = group.on_root(lambda: [find_files(argument) for argument in arguments] or [[built_in()]])
    return [[File(*file) for file in files] for files in found]


def merged(listed: Sequence[Sequence[File]]) -> list[File]:
    """All files in order; one that two arguments name is read once."""
    return list(dict.fromkeys(file for files in listed for file in files))


def cache_folder(settings: CorpusSettings, group: Group) -> Path:
    return Path(group.on_root(lambda: str(open_cache(settings.cache_dir))))


def find_tokenizer(files: Sequence[File], settings: CorpusSettings, cache: Path, group: Group) -> Tokenizer:
    """Collective. The tokenizer that the settings name, else that of a prepared folder, else one trained on `files`."""
    # `tokenizers` reads this when it first works, and would otherwise start a thread for every core in every rank.
    os.environ.setdefault("RAYON_NUM_THREADS", str(max(group.threads, group.cores // group.local_size)))

    def choose() -> str:
        prepared = [Corpus(Path(file.path)).folder / "tokenizer" for file in files if file.is_prepared]
        if (name := settings.tokenizer) and not Path(name).expanduser().exists():
            # Kept by name, so that later runs need neither the hub nor its cache.
            folder = cache / "tokenizers" / digest([name, settings.cased])
            build_once(folder, lambda into: load_tokenizer(name, settings.cased).save(into))
            return str(folder)
        if settings.tokenizer:
            tokenizer = load_tokenizer(settings.tokenizer, settings.cased)
            folder = cache / "tokenizers" / tokenizer.fingerprint
            build_once(folder, tokenizer.save)
            return str(folder)
        if prepared:
            return str(prepared[0])
        if any(file.is_shard for file in files):
            raise UserError(
                "HDF5 shards hold ids without their vocabulary: name it, "
                "such as --tokenizer google-bert/bert-large-uncased for NVIDIA's"
            )
        folder = cache / "tokenizers" / digest([reading_key(files, settings), settings.vocab_size, settings.cased])
        if not folder.exists():
            log.info("Training a WordPiece vocabulary")
        build_once(folder, lambda into: train_tokenizer(files, settings).save(into))
        return str(folder)

    folder = Path(group.on_root(choose))

    def load() -> Tokenizer:
        if not folder.is_dir():
            raise UserError(f"{folder} is missing: all nodes must see the same data and --cache-dir")
        return load_tokenizer(folder)

    tokenizer = everywhere(load, group)
    is_given = settings.tokenizer or any(file.is_prepared for file in files)
    if is_given and settings.vocab_size not in (None, tokenizer.vocab_size):
        log.warning("--vocab-size has no effect: the tokenizer is given, and has %d tokens", tokenizer.vocab_size)
    return tokenizer


def open_corpora(
    files: Sequence[File], settings: CorpusSettings, tokenizer: Tokenizer, cache: Path, group: Group
) -> list[Corpus]:
    """Collective. A corpus for each prepared folder, and one for each run of raw files, from the cache if there."""
    folders = []
    for is_prepared, run in groupby(files, key=lambda file: file.is_prepared):
        if is_prepared:
            folders += [Path(file.path) for file in run]
        else:
            raw = list(run)
            folders.append(cache / "corpora" / corpus_key(raw, settings, tokenizer))
            build_corpus(folders[-1], raw, settings, tokenizer, group)
    return everywhere(lambda: [_open(folder, settings, tokenizer) for folder in folders], group)


def everywhere(make: Callable[[], T], group: Group) -> T:
    """Collective. Each rank makes its own object, and an error on one is raised on all."""
    made: list[T] = []
    group.each(lambda: made.append(make()))
    return made[0]


def _open(folder: Path, settings: CorpusSettings, tokenizer: Tokenizer) -> Corpus:
    corpus = Corpus(folder)
    manifest = corpus.manifest
    # The stored fingerprint saves loading the tokenizer, but another release of `tokenizers` may give another.
    if tokenizer.fingerprint != manifest["tokenizer"] and (
        load_tokenizer(folder / "tokenizer").fingerprint != tokenizer.fingerprint
    ):
        raise UserError(
            f"{folder} was prepared with another tokenizer than this run's: "
            "prepare it again with the --tokenizer of the model or of the other data"
        )
    if settings.deduplicate and manifest["duplicates"] and not manifest["deduplicated"]:
        raise UserError(f"{folder} was prepared with its duplicates: prepare it again with --deduplicate")
    return corpus
