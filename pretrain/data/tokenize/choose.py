"""Which tokenizer a command uses. Rank 0 decides, so that all ranks agree."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from pretrain.config.data import LARGEST_VOCABULARY, CorpusSettings
from pretrain.data.cache import build_once
from pretrain.data.read.documents import reading_key
from pretrain.data.read.find_files import File
from pretrain.data.tokenize.loading import load_tokenizer
from pretrain.data.tokenize.locate import locate
from pretrain.data.tokenize.tokenizer import Tokenizer
from pretrain.data.tokenize.train_vocabulary import train_tokenizer
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.store.digests import digest

_COPY_VERSION = 3  # in the key of a cached copy; raise it when the same files come to be read in another way
_TRAINING_VERSION = 2  # the same for a tokenizer that is trained


def find_tokenizer(files: Sequence[File], settings: CorpusSettings, cache: Path, group: Group) -> Tokenizer:
    """Collective. The tokenizer that the settings name, else that of a prepared folder, else one trained on `files`."""
    # `tokenizers` reads this when it first works, and would otherwise start a thread for every core in every rank.
    os.environ.setdefault("RAYON_NUM_THREADS", str(max(group.threads, group.cores // group.local_size)))

    def choose() -> str:
        prepared = [Path(file.path, "tokenizer") for file in files if file.is_prepared]
        if settings.tokenizer:
            return str(_copy_in_cache(settings.tokenizer, settings, cache))
        if prepared:
            return str(prepared[0])
        if any(file.is_shard for file in files):
            raise UserError(
                "HDF5 shards hold ids without their vocabulary: name it, "
                "such as --tokenizer google-bert/bert-large-uncased for NVIDIA's"
            )
        if (settings.vocab_size or 0) > LARGEST_VOCABULARY:  # from a model's config.json
            raise UserError(f"a vocab_size of {settings.vocab_size:,} is past the limit of {LARGEST_VOCABULARY:,}")
        key = [reading_key(files, settings), settings.vocab_size, settings.cased, settings.tokenizer_type]
        folder = cache / "tokenizers" / digest([*key, _TRAINING_VERSION])
        build_once(folder, lambda into: train_tokenizer(files, settings).save(into))
        return str(folder)

    folder = Path(group.on_root(choose))

    def load() -> Tokenizer:
        if not folder.is_dir():
            raise UserError(f"{folder} is missing: all nodes must see the same data and --cache-dir")
        return load_tokenizer(folder)

    tokenizer = group.build(load)
    if settings.tokenizer or any(file.is_prepared for file in files):
        group.build(lambda: _check_given(tokenizer, settings))
    return tokenizer if settings.whole_special_tokens else tokenizer.without_markers()


def _check_given(tokenizer: Tokenizer, settings: CorpusSettings) -> None:
    """The settings for training a tokenizer must not contradict one that is there already."""
    if settings.tokenizer_type not in (None, tokenizer.model_type):
        raise UserError(
            f"--tokenizer-type {settings.tokenizer_type} is for a tokenizer that is trained on the data, "
            f"but this run is given one, of the type {tokenizer.model_type}"
        )
    if settings.keep_whitespace and tokenizer.model_type != "characters" and not tokenizer.sees_newlines:
        raise UserError(
            "--keep-whitespace needs a tokenizer that has tokens for it, such as a byte-level BPE: this one drops it"
        )


def _copy_in_cache(name: str, settings: CorpusSettings, cache: Path) -> Path:
    """Later runs open the copy, and so need neither the hub nor `transformers`."""
    load = functools.cache(lambda: load_tokenizer(name, settings.cased))
    key: list[object] = [name, settings.cased]
    if Path(name).expanduser().exists():
        given = locate(name)
        key[0] = given.digests()
        if given.is_word_list and not given.stock_class:
            load()  # for its warnings
    folder = cache / "tokenizers" / digest([*key, _COPY_VERSION])
    build_once(folder, lambda into: load().save(into))
    return folder
