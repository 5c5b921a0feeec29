"""NVIDIA's HDF5 shards, whose samples are already paired and masked.

They are compressed in blocks, so reading one sample at random costs as much as thousands. Each shard is therefore
unpacked once into the cache, as rows of: length, first segment's length, sentence label, ids, positions, labels.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from pretrain.config.data import DataSettings
from pretrain.data.arrays import Flags, Ints, Keys, offsets_of, ranges
from pretrain.data.batch import Batch
from pretrain.data.cache import build_once, read_record
from pretrain.data.checksums import Checked, StoredArrays, check_if_small, write_checksums
from pretrain.data.corpus.storage import token_dtype
from pretrain.data.overlap import Passages, Text
from pretrain.data.read.find_files import File
from pretrain.data.sampling import leaks
from pretrain.data.sampling.masking import Corrupt
from pretrain.data.tokenize.tokenizer import Tokenizer
from pretrain.errors import UserError, first_line
from pretrain.parallel import Group
from pretrain.store.digests import digest
from pretrain.store.files import write_json
from pretrain.ticker import Ticker

log = logging.getLogger(__name__)

VERSION = 2
_ARRAYS = ("input_ids", "input_mask", "segment_ids", "masked_lm_positions", "masked_lm_ids", "next_sentence_labels")
_BLOCK = 1 << 14  # rows
MOST_COPIES = 10 * leaks.MOST_COPIES  # shards have each text five or ten times, with other masks and partners


@dataclass(frozen=True)
class Rows:
    """Some of a shard's rows."""

    values: Checked
    columns: int  # 3 + width + 2 * predictions
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def read(self, first: int, count: int) -> NDArray[Any]:
        """The values of `count` rows, as one flat array."""
        start = (self.numbers.start + first) * self.columns
        values: NDArray[Any] = self.values[start : start + count * self.columns]
        return values


@dataclass(frozen=True)
class ShardSamples:
    shards: Sequence[Rows]
    width: int
    counts: Ints  # [vocab]
    fingerprint: str
    tokenizer: Tokenizer
    settings: DataSettings
    skipped: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # rows that are no samples, ascending

    def __len__(self) -> int:
        return int(self._bounds[-1]) - len(self.skipped)

    def batch(self, numbers: Ints, keys: Keys, training: bool, corrupt: Corrupt) -> Batch:
        batch = _as_batch(self._read(numbers + self._skips.searchsorted(numbers, "right")), self.width)
        if not training:
            batch.input_ids[batch.targets] = self.tokenizer.mask_id
        return batch if self.settings.sentence_pairs else replace(batch, pair_labels=batch.pair_labels[:0])

    def text(self, size: int) -> Iterator[Text]:
        for _, rows in self.blocks():
            ids = np.append(rows, np.full(size, -1))
            starts, ends = np.flatnonzero(np.diff(ids >= 0, prepend=False)).reshape(-1, 2).T
            yield ids, starts, ends - starts

    def whole_documents(self) -> Keys:
        return np.empty(0, np.uint64)

    def holds(self, passages: Passages) -> Flags:
        found = passages.find_in(self.blocks(), MOST_COPIES)
        return found.occurs(~np.isin(found.starts // (self.width + 1), self.skipped))

    def blocks(self) -> Iterator[tuple[int, Ints]]:
        """The rows' text as it was before masking. Each row is padded with -1, to one more than the width."""
        ticker = Ticker("Looking for overlap: shard", len(self.shards))
        for shard, bound in zip(self.shards, self._bounds.tolist(), strict=False):
            for first in range(0, len(shard), _BLOCK):
                rows = shard.read(first, min(_BLOCK, len(shard) - first)).reshape(-1, shard.columns)
                ids = np.where(np.arange(self.width + 1) < rows[:, :1], rows[:, 3 : 4 + self.width].astype(int), -1)
                places, labels = np.hsplit(rows[:, 3 + self.width :], 2)
                ids[np.nonzero(places)[0], places[places > 0]] = labels[places > 0]
                yield (bound + first) * (self.width + 1), ids.ravel()
            ticker.tick()

    def count_tokens(self, rows: Ints) -> Ints:
        counts = np.zeros_like(self.counts)
        for first in range(0, len(rows), _BLOCK):
            counts += _count_tokens(self._read(rows[first : first + _BLOCK]), self.width, self.tokenizer)
        return counts

    def _read(self, rows: Ints) -> NDArray[Any]:
        shard = np.searchsorted(self._bounds, rows, side="right") - 1
        places = zip(shard.tolist(), (rows - self._bounds[shard]).tolist(), strict=True)
        return np.array([self.shards[each].read(row, 1) for each, row in places])

    @cached_property
    def _skips(self) -> Ints:
        """The number of the sample that follows each skipped row."""
        return self.skipped - np.arange(len(self.skipped))

    @cached_property
    def _bounds(self) -> Ints:
        return offsets_of(np.array([len(shard) for shard in self.shards]))


def are_shards(files: Sequence[File]) -> bool:
    kinds = {file.is_shard for file in files}
    if len(kinds) > 1:
        raise UserError("HDF5 shards are already masked, and cannot be mixed with text in one --data")
    return True in kinds


def open_shards(
    files: Sequence[File], settings: DataSettings, tokenizer: Tokenizer, cache: Path, group: Group
) -> ShardSamples:
    """Collective."""
    folders = [cache / "shards" / digest([VERSION, file, tokenizer.fingerprint]) for file in files]

    def check(folder: Path) -> None:
        arrays = _open(folder)[1]
        arrays.read("counts.bin", "<i8")
        check_if_small([arrays], share=1 / len(files))

    def unpack_share() -> None:
        for file, folder in list(zip(files, folders, strict=True))[group.rank :: group.size]:
            build_once(folder, partial(_unpack, file.path, tokenizer), check)

    def open_all() -> ShardSamples:
        records, stored, shards = zip(*map(_open, folders), strict=True)
        check_if_small(stored)
        counts = np.zeros(tokenizer.vocab_size, dtype=np.int64)
        for arrays in stored:
            counts += arrays.read("counts.bin", "<i8")
        for file, record in zip(files, records, strict=True):
            if record["width"] > settings.max_seq_length:
                raise UserError(
                    f"{file.path} has sequences of {record['width']}: pass --max-seq-length {record['width']}"
                )
            if (record["width"], record["columns"]) != (records[0]["width"], records[0]["columns"]):
                raise UserError(
                    f"{file.path} and {files[0].path} differ in length or predictions: use one kind in a run"
                )
        if not sum(map(len, shards)):
            raise UserError(f"{files[0].path} holds no samples")
        fingerprint = digest([record["fingerprint"] for record in records])
        return ShardSamples(shards, records[0]["width"], counts, fingerprint, tokenizer, settings)

    group.each(unpack_share)
    return group.build(open_all)


def _open(folder: Path) -> tuple[dict[str, Any], StoredArrays, Rows]:
    record = read_record(folder / "shard.json", VERSION, "sizes", "dtype", "width", "columns", "fingerprint")
    arrays = StoredArrays(folder, record)
    values = arrays.open("rows.bin", record["dtype"])
    rows = Rows(values, record["columns"], range(len(values) // record["columns"]))
    return record, arrays, rows


def _as_batch(rows: NDArray[Any], width: int) -> Batch:
    rows = rows.astype(np.int64)
    lengths, first_lengths, is_random = rows[:, :3].T.copy()
    places, labels = np.hsplit(rows[:, 3 + width :], 2)  # [samples, predictions]; a place of 0 is padding
    offsets, positions = offsets_of(lengths), ranges(0, lengths)
    ids = rows[:, 3 : 3 + width][np.arange(width) < lengths[:, None]]
    types = (positions >= np.repeat(first_lengths, lengths)).astype(np.int64)
    targets, first = np.unique((places + offsets[:-1, None])[places > 0], return_index=True)
    return Batch(ids, types, positions, offsets, targets, labels[places > 0][first], is_random)


def _count_tokens(rows: NDArray[Any], width: int, tokenizer: Tokenizer) -> Ints:
    """Token counts of the text as it was before masking."""
    batch = _as_batch(rows, width)
    batch.input_ids[batch.targets] = batch.labels
    counts = np.bincount(batch.input_ids, minlength=tokenizer.vocab_size)
    counts[[tokenizer.cls_id, tokenizer.sep_id]] = 0
    return counts


def _unpack(path: str, tokenizer: Tokenizer, folder: Path) -> None:
    import h5py

    log.info("Unpacking %s", path)
    try:
        shard = h5py.File(path, "r", locking=False)
    except OSError as error:
        raise UserError(f"cannot read {path} as HDF5: {first_line(error)}") from None
    counts, content = np.zeros(tokenizer.vocab_size, dtype="<i8"), xxhash.xxh3_128()
    dtype = token_dtype(tokenizer.vocab_size)
    with shard, (folder / "rows.bin").open("wb") as file:
        if missing := [name for name in _ARRAYS if name not in shard]:
            raise UserError(f"{path} is not a pre-masked BERT shard: it has no {missing[0]!r}")
        shapes = [shard[name].shape for name in _ARRAYS]
        (samples, width), predictions = (*shapes[0], 0, 0)[:2], (0, *shapes[3])[-1]
        if shapes[:5] != [(samples, width)] * 3 + [(samples, predictions)] * 2 or shard[_ARRAYS[5]].size != samples:
            raise UserError(f"{path} is not a pre-masked BERT shard: its arrays have the shapes {shapes}")
        for start in range(0, samples, _BLOCK):
            rows = _rows(path, tokenizer, *(shard[name][start : start + _BLOCK].astype(np.int64) for name in _ARRAYS))
            counts += _count_tokens(rows, width, tokenizer)
            content.update(data := rows.astype(dtype).tobytes())
            file.write(data)
    (folder / "counts.bin").write_bytes(counts.tobytes())
    facts = {"width": width, "columns": 3 + width + 2 * predictions, "dtype": dtype, "fingerprint": content.hexdigest()}
    write_json(folder / "shard.json", {"version": VERSION, **facts, **write_checksums(folder)})


def _rows(
    path: str, tokenizer: Tokenizer, ids: Ints, mask: Ints, segments: Ints, places: Ints, labels: Ints, is_random: Ints
) -> Ints:
    lengths = np.count_nonzero(mask, axis=1)
    real = np.arange(ids.shape[1]) < lengths[:, None]
    first_lengths = np.count_nonzero(real & (segments == 0), axis=1)
    used = np.logical_and.accumulate(places != 0, axis=1)  # the list ends at its first 0
    ids, places, labels = ids * real, places * used, labels * used
    if not 0 <= min(ids.min(), labels.min()) <= max(ids.max(), labels.max()) < tokenizer.vocab_size:
        raise UserError(
            f"{path} has ids outside the tokenizer's {tokenizer.vocab_size}: pass the --tokenizer that made it"
        )
    problems = {
        "padding before the end of a sequence": (mask != 0) != real,
        "segment ids other than 0s followed by 1s": real
        & (segments != (np.arange(ids.shape[1]) >= first_lengths[:, None])),
        "a masked position outside its sequence": (places < 0) | (used & (places >= lengths[:, None])),
        "a sentence label other than 0 or 1": (is_random < 0) | (is_random > 1),
    }
    for problem, where in problems.items():
        if where.any():
            raise UserError(f"{path} has {problem}")
    rows: Ints = np.column_stack([lengths, first_lengths, is_random, ids, places, labels])[lengths > 0]
    return rows
