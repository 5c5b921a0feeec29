"""Corpora as a training stream and the text that is held out of it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from pretrain.config.data import DataSettings
from pretrain.data.arrays import Ints, offsets_of, ranges
from pretrain.data.cache import build_once, read_record
from pretrain.data.checksums import StoredArrays, check_if_small, write_checksums
from pretrain.data.corpus.storage import Corpus
from pretrain.data.overlap import Passages, joined, passage_size
from pretrain.data.sampling import leaks, packing
from pretrain.data.sampling.corpus_text import blocks_of, text_of
from pretrain.data.sampling.held_out_split import Split, hold_out, without
from pretrain.data.sampling.order import EvalSet, Evaluated, TrainingData
from pretrain.data.sampling.samples import TextSamples, special_tokens
from pretrain.data.tokenize.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.store.digests import digest
from pretrain.store.files import write_json

log = logging.getLogger(__name__)


def training_data(
    corpora: Sequence[Corpus],
    evaluated: Evaluated | None,
    settings: DataSettings,
    tokenizer: Tokenizer,
    cache: Path,
    group: Group,
) -> TrainingData:
    """Collective. Without `evaluated`, part of the corpora is held out."""
    splitter = _Splitter(corpora, evaluated, settings, tokenizer, cache)
    folder = index_folder(cache, settings, splitter.key)
    sides = ["training"] if evaluated else ["training", "held-out"]
    open_split = partial(_open_split, sides=sides, corpora=corpora)
    group.on_root(lambda: build_once(folder, splitter.write, open_split))

    def open_all() -> TrainingData:
        record, counts, indices = open_split(folder)

        def side(name: str) -> list[TextSamples]:
            pairs = zip(corpora, indices[name], strict=True)
            return [TextSamples(corpus, index, tokenizer, settings) for corpus, index in pairs]

        training = side("training")
        if settings.data_weights and not all(training):
            raise UserError("all of one --data source is held out for evaluation, so --data-weights cannot be met")
        leaks.describe(record["leaked"], int(counts.sum()), record["common"])
        if record["overlaps"]:
            log.warning("The data has too little distinct text to hold any out: evaluation is on training text")
        shares = [round(weight / sum(settings.data_weights), 12) for weight in settings.data_weights]
        return TrainingData(
            tokenizer=tokenizer,
            fingerprint=digest([[corpus.fingerprint for corpus in corpora], record["fingerprint"], shares]),
            documents=record["documents"],
            tokens=int(counts.sum()),
            token_counts=counts,
            eval_sets=evaluated.sets if evaluated else {"held-out": EvalSet(side("held-out"))},
            sources=training,
            weights=shares,
            seed=settings.seed,
        )

    return group.build(open_all)


def index_folder(cache: Path, settings: DataSettings, content: object) -> Path:
    return cache / "indices" / digest([packing.VERSION, content, settings.max_seq_length, settings.objective])


def _open_split(
    folder: Path, sides: list[str], corpora: Sequence[Corpus]
) -> tuple[dict[str, Any], Ints, dict[str, list[packing.Index]]]:
    keys = "fingerprint", "documents", "leaked", "common", "overlaps"
    record = read_record(folder / "split.json", packing.VERSION, *keys)
    counts = StoredArrays(folder, record).read("counts.bin", "<i8")
    indices = {side: [packing.Index(folder / f"{side}-{number}") for number in range(len(corpora))] for side in sides}
    check_if_small([index.arrays for side in sides for index in indices[side]])
    return record, counts, indices


@dataclass(frozen=True)
class _Splitter:
    corpora: Sequence[Corpus]
    evaluated: Evaluated | None
    settings: DataSettings
    tokenizer: Tokenizer
    cache: Path

    @property
    def key(self) -> object:
        rule = self.evaluated.fingerprint if self.evaluated else self.settings.held_out_share
        # Two tokenizers can give the same ids, but other counts and another size of a passage.
        content = [self.tokenizer.fingerprint, *(corpus.fingerprint for corpus in self.corpora)]
        return [content, rule, self.settings.leave_out_passages]

    def write(self, folder: Path) -> None:
        corpora, shape = self.corpora, (self.settings.max_seq_length, special_tokens(self.settings))
        share, cuts, common = self.settings.held_out_share, {}, 0.0
        if self.settings.leave_out_passages:
            found = leaks.find_leaks(self.cache, self.key, share, self._search)
            share, common = float(found["share"]), float(found["common"])
            cuts = self._cuts(found["starts"], found["lengths"])
        by_documents = self._by_documents(share)
        split = replace(by_documents, cuts=cuts)
        if not self.evaluated:
            seen = np.zeros(len(split.held_out), dtype=bool)
            for number, corpus in enumerate(corpora):
                packing.write_index(folder / f"held-out-{number}", split.evaluated(corpus, seen), *shape)

        if overlaps := not any(len(starts) for corpus in corpora for starts, _ in split.training(corpus)):
            if self.evaluated:
                raise UserError("all of --data is also in the evaluation text, which leaves nothing to train on")
            split = by_documents = without([])
        counts, documents, places = np.zeros_like(corpora[0].counts), 0, xxhash.xxh3_128()
        for number, corpus in enumerate(corpora):
            packing.write_index(folder / f"training-{number}", split.training(corpus), *shape)
            counts += corpus.counts
            documents += len(corpus.hashes)
            for starts, lengths in split.left_out(corpus):
                counts -= _count_tokens(corpus, starts, lengths)
                places.update(np.stack([starts, lengths], axis=1).astype("<i8").tobytes())
                owners, which = np.unique(corpus.offsets.searchsorted(starts, "right"), return_inverse=True)
                whole = np.bincount(which, weights=lengths) == corpus.offsets[owners] - corpus.offsets[owners - 1]
                documents -= int(whole.sum())
        (folder / "counts.bin").write_bytes(counts.tobytes())
        leaked = self._bounds[-1] - counts.sum() - (0 if self.evaluated else self._tokens_left_out(by_documents))
        facts = {"documents": documents, "leaked": int(leaked), "common": common, "overlaps": overlaps}
        record = {"version": packing.VERSION, "fingerprint": places.hexdigest(), **facts, **write_checksums(folder)}
        write_json(folder / "split.json", record)

    def _by_documents(self, share: float) -> Split:
        if self.evaluated:
            return without(source.whole_documents() for source in self.evaluated.sources)
        return hold_out(self.corpora, share)

    def _search(self, share: float) -> leaks.Arrays:
        """The places are counted through all corpora, end to end."""
        split = self._by_documents(share)
        size = passage_size(np.sum([corpus.counts for corpus in self.corpora], axis=0), self.tokenizer)
        if self.evaluated:
            passages = self.evaluated.passages(size)
        else:
            seen = np.zeros(len(split.held_out), dtype=bool)
            texts = (text_of(each, split.evaluated(each, seen), size) for each in self.corpora)
            passages = Passages(chain.from_iterable(texts), size)

        def blocks() -> Iterator[tuple[int, Ints]]:
            for bound, corpus in zip(self._bounds.tolist(), self.corpora, strict=False):
                yield from ((bound + first, ids) for first, ids in blocks_of(corpus, split.left_out(corpus), size))

        found = passages.find_in(blocks(), leaks.MOST_COPIES)
        starts, lengths = joined(found.starts, found.lengths)
        cost = 0 if self.evaluated else (self._tokens_left_out(split) + lengths.sum()) / self._bounds[-1]
        return {"starts": starts, "lengths": lengths, "cost": np.array(cost), "common": np.array(found.common_share)}

    def _cuts(self, starts: Ints, lengths: Ints) -> dict[str, tuple[Ints, Ints]]:
        cuts = {}
        for corpus, first in zip(self.corpora, self._bounds, strict=False):
            begins, ends = (np.clip(each - first, 0, len(corpus.tokens)) for each in (starts, starts + lengths))
            cuts[corpus.fingerprint] = begins[ends > begins], (ends - begins)[ends > begins]
        return cuts

    def _tokens_left_out(self, split: Split) -> int:
        return sum(int(lengths.sum()) for corpus in self.corpora for _, lengths in split.left_out(corpus))

    @property
    def _bounds(self) -> Ints:
        return offsets_of(np.array([len(corpus.tokens) for corpus in self.corpora]))


def _count_tokens(corpus: Corpus, starts: Ints, lengths: Ints) -> Ints:
    counts = np.zeros_like(corpus.counts)
    for first in range(0, len(starts), 256):
        ids = corpus.tokens[ranges(starts[first : first + 256], lengths[first : first + 256])]
        counts += np.bincount(ids, minlength=len(counts))
    return counts
