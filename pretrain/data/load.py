"""From the settings to the training stream and the evaluation sets."""

import logging
import re
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from pretrain.config.data import DataSettings
from pretrain.data.arrays import Ints, ranges
from pretrain.data.cache import build_once, cache_folder, read_record
from pretrain.data.checksums import StoredArrays, check_if_small, write_checksums
from pretrain.data.corpus.checks import check_fit, check_pairs, check_whole_words
from pretrain.data.corpus.opening import open_corpora
from pretrain.data.corpus.storage import Corpus
from pretrain.data.idle_settings import check_reading, check_sampling, check_tokenizer
from pretrain.data.read.find_files import File, evaluation_files, merged, training_files
from pretrain.data.sampling import held_out_split, packing
from pretrain.data.sampling.hdf5_shards import are_shards, open_shards, shard_training_data
from pretrain.data.sampling.order import EvalSet, TrainingData
from pretrain.data.sampling.samples import TextSamples, special_tokens
from pretrain.data.tokenize.choose import find_tokenizer
from pretrain.data.tokenize.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.store.digests import digest
from pretrain.store.files import write_json

log = logging.getLogger(__name__)


def load_data(
    settings: DataSettings,
    group: Group,
    leave_out: Sequence[Path] = (),
    stated: Collection[str] = (),
    is_resumed: bool = False,
) -> TrainingData:
    """Collective. Tokenizes and indexes whatever the cache does not hold yet.

    `leave_out` names output folders, and `stated` the settings that are refused if they have no effect.
    """
    listed = training_files(settings, group, leave_out)
    if settings.data_weights and not all(listed):
        raise UserError(f"{settings.data[listed.index([])]} is empty, so it cannot have a share of the samples")
    eval_files = evaluation_files(settings.eval_data, settings, group, leave_out) if settings.eval_data else []
    files, cache = merged(listed), cache_folder(settings.cache_dir, group)
    group.on_root(lambda: check_reading(merged([files, *eval_files]), settings, stated))
    group.on_root(lambda: check_sampling(files, settings, stated))
    tokenizer = find_tokenizer(files, settings, cache, group)
    check_tokenizer(files, tokenizer, settings, stated)
    eval_sets = {
        name: _eval_set(name, each, settings, tokenizer, cache, group)
        for name, each in zip(short_names(settings.eval_data), eval_files, strict=True)
        if each
    }
    if are_shards(files):
        return shard_training_data(open_shards(files, settings, tokenizer, cache, group), eval_sets)

    by_weight = [
        open_corpora(each, settings, tokenizer, cache, group) for each in (listed if settings.data_weights else [files])
    ]
    corpora = [corpus for each in by_weight for corpus in each]
    if settings.data_weights and len(corpora) > len(listed):
        raise UserError("with --data-weights, give each prepared folder as a --data argument of its own")
    check_fit("--data", corpora, tokenizer, strict=not is_resumed)
    if settings.whole_word_masking:
        group.on_root(lambda: check_whole_words(corpora, tokenizer))
    if settings.sentence_pairs:
        group.on_root(lambda: check_pairs(corpora, tokenizer))
    return training_data(corpora, eval_sets, settings, tokenizer, cache, group)


def load_eval_set(settings: DataSettings, group: Group) -> tuple[Tokenizer, EvalSet]:
    """Collective. All of `settings.data` as one evaluation set."""
    files, cache = merged(evaluation_files(settings.data, settings, group)), cache_folder(settings.cache_dir, group)
    group.on_root(lambda: check_reading(files, settings, settings.model_fields_set))
    group.on_root(lambda: check_sampling(files, settings, settings.model_fields_set))
    tokenizer = find_tokenizer(files, settings, cache, group)
    return tokenizer, _eval_set("--data", files, settings, tokenizer, cache, group)


def training_data(
    corpora: Sequence[Corpus],
    eval_sets: dict[str, EvalSet],
    settings: DataSettings,
    tokenizer: Tokenizer,
    cache: Path,
    group: Group,
) -> TrainingData:
    """Collective. Without `eval_sets`, part of the corpora is held out."""
    sources = (source for each in eval_sets.values() for source in each.sources)
    eval_corpora = [source.corpus for source in sources if isinstance(source, TextSamples)]
    content = [corpus.fingerprint for corpus in corpora]
    rule = [corpus.fingerprint for corpus in eval_corpora] if eval_sets else settings.held_out_share
    folder = _index_folder(cache, settings, [content, rule])
    sides = ["training"] if eval_sets else ["training", "held-out"]
    open_split = partial(_open_split, sides=sides, corpora=corpora)
    write = partial(_write_split, corpora=corpora, eval_corpora=eval_corpora if eval_sets else None, settings=settings)
    group.on_root(lambda: build_once(folder, write, open_split))

    def open_all() -> TrainingData:
        record, counts, indices = open_split(folder)

        def side(name: str) -> list[TextSamples]:
            pairs = zip(corpora, indices[name], strict=True)
            return [TextSamples(corpus, index, tokenizer, settings) for corpus, index in pairs]

        training = side("training")
        if settings.data_weights and not all(training):
            raise UserError("all of one --data source is held out for evaluation, so --data-weights cannot be met")
        if eval_sets and record["left_out"]:
            log.info("Left out of training: %d documents that are also in --eval-data", record["left_out"])
        if record["overlaps"]:
            log.warning("The data has too little distinct text to hold any out: evaluation is on training text")
        shares = [round(weight / sum(settings.data_weights), 12) for weight in settings.data_weights]
        return TrainingData(
            tokenizer=tokenizer,
            fingerprint=digest([content, record["fingerprint"], shares]),
            documents=record["documents"],
            tokens=int(counts.sum()),
            token_counts=counts,
            eval_sets=eval_sets or {"held-out": EvalSet(side("held-out"))},
            sources=training,
            weights=shares,
            seed=settings.seed,
        )

    return group.build(open_all)


def _open_split(
    folder: Path, sides: list[str], corpora: Sequence[Corpus]
) -> tuple[dict[str, Any], Ints, dict[str, list[packing.Index]]]:
    record = read_record(folder / "split.json", packing.VERSION, "fingerprint", "documents", "left_out", "overlaps")
    counts = StoredArrays(folder, record).read("counts.bin", "<i8")
    indices = {side: [packing.Index(folder / f"{side}-{number}") for number in range(len(corpora))] for side in sides}
    check_if_small([index.arrays for side in sides for index in indices[side]])
    return record, counts, indices


def _open_index(folder: Path) -> packing.Index:
    index = packing.Index(folder)
    check_if_small([index.arrays])
    return index


def _write_split(
    folder: Path, corpora: Sequence[Corpus], eval_corpora: Sequence[Corpus] | None, settings: DataSettings
) -> None:
    shape = settings.max_seq_length, special_tokens(settings)
    rule = (
        held_out_split.hold_out(corpora, settings.held_out_share)
        if eval_corpora is None
        else held_out_split.without(eval_corpora)
    )
    if eval_corpora is None:
        seen = np.zeros(len(rule.held_out), dtype=bool)
        for number, corpus in enumerate(corpora):
            packing.write_index(folder / f"held-out-{number}", rule.left_out(corpus, seen), *shape)

    if overlaps := not any(len(starts) for corpus in corpora for starts, _ in rule.training(corpus)):
        if eval_corpora is not None:
            raise UserError("every document of --data is also in --eval-data, which leaves nothing to train on")
        rule = held_out_split.without([])
    counts, documents, left_out = np.zeros_like(corpora[0].counts), 0, 0
    places = xxhash.xxh3_128()
    for number, corpus in enumerate(corpora):
        packing.write_index(folder / f"training-{number}", rule.training(corpus), *shape)
        counts += corpus.counts
        documents += len(corpus.hashes)
        for starts, lengths in rule.left_out(corpus):
            counts -= _count_tokens(corpus, starts, lengths)
            places.update(np.stack([starts, lengths], axis=1).astype("<i8").tobytes())
            owners, which = np.unique(corpus.offsets.searchsorted(starts, "right"), return_inverse=True)
            whole = np.bincount(which, weights=lengths) == corpus.offsets[owners] - corpus.offsets[owners - 1]
            left_out += int(whole.sum())
    (folder / "counts.bin").write_bytes(counts.tobytes())
    facts = {"documents": documents - left_out, "left_out": left_out, "overlaps": overlaps, **write_checksums(folder)}
    write_json(folder / "split.json", {"version": packing.VERSION, "fingerprint": places.hexdigest(), **facts})


def _count_tokens(corpus: Corpus, starts: Ints, lengths: Ints) -> Ints:
    counts = np.zeros_like(corpus.counts)
    for first in range(0, len(starts), 256):
        ids = corpus.tokens[ranges(starts[first : first + 256], lengths[first : first + 256])]
        counts += np.bincount(ids, minlength=len(counts))
    return counts


def _eval_set(
    name: str, files: Sequence[File], settings: DataSettings, tokenizer: Tokenizer, cache: Path, group: Group
) -> EvalSet:
    if are_shards(files):
        return EvalSet([open_shards(files, settings, tokenizer, cache, group)])
    corpora = open_corpora(files, settings.model_copy(update={"deduplicate": False}), tokenizer, cache, group)
    check_fit(name, corpora, tokenizer, strict=False)
    return EvalSet([all_samples(corpus, settings, tokenizer, cache, group) for corpus in corpora])


def all_samples(corpus: Corpus, settings: DataSettings, tokenizer: Tokenizer, cache: Path, group: Group) -> TextSamples:
    """Collective. The samples of a whole corpus."""
    folder = _index_folder(cache, settings, corpus.fingerprint)
    spans = ((starts, lengths) for starts, lengths, _ in corpus.blocks())
    shape = settings.max_seq_length, special_tokens(settings)
    group.on_root(lambda: build_once(folder, lambda into: packing.write_index(into, spans, *shape), _open_index))
    return group.build(lambda: TextSamples(corpus, _open_index(folder), tokenizer, settings))


def _index_folder(cache: Path, settings: DataSettings, content: object) -> Path:
    return cache / "indices" / digest([packing.VERSION, content, settings.max_seq_length, settings.objective])


def short_names(arguments: Sequence[str]) -> list[str]:
    """Short distinct names that can stand in a metric's name."""
    names: list[str] = []
    for argument in arguments:
        parts = (
            re.sub(r"[^\w-]+", "-", part.lstrip(".").partition(".")[0]).strip("-")
            for part in Path(argument).parts[::-1]
        )
        stem = next(filter(None, parts), "eval")
        candidates = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(names) + 2))
        names.append(next(name for name in candidates if name not in names))
    return names
