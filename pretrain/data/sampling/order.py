"""The training stream and the evaluation sets: which samples a step, a rank and a micro-batch get."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pretrain.data.arrays import Ints, Keys, draw, offsets_of, permute
from pretrain.data.batch import Batch
from pretrain.data.overlap import Passages, Text
from pretrain.data.sampling.masking import Corrupt, mask
from pretrain.data.sampling.mixture import Mixture
from pretrain.data.sampling.samples import Samples, gather
from pretrain.data.tokenize.tokenizer import Tokenizer


@dataclass(frozen=True)
class EvalSet:
    """Samples whose pairs and masks never change, whatever the seed."""

    sources: Sequence[Samples]

    @property
    def samples(self) -> int:
        return sum(map(len, self.sources))

    @property
    def fingerprints(self) -> list[str]:
        return [source.fingerprint for source in self.sources]

    def text(self, size: int) -> Iterator[Text]:
        return (block for source in self.sources for block in source.text(size))

    def batches(
        self, rank: int, size: int, batch_size: int, limit: int | None = None, corrupt: Corrupt = mask
    ) -> Iterator[Batch]:
        """This rank's share of all samples, or of `limit` evenly spread ones. Ranks may get unequal numbers."""
        total = self.samples
        count = total if limit is None else min(limit, total)
        bounds, stop = offsets_of(np.array([len(source) for source in self.sources])), (rank + 1) * count // size
        for start in range(rank * count // size, stop, batch_size):
            numbers = np.array([each * total // count for each in range(start, min(start + batch_size, stop))])
            source = np.searchsorted(bounds, numbers, side="right") - 1
            yield gather(self.sources, source, numbers - bounds[source], draw(0, numbers), False, corrupt)


@dataclass(frozen=True)
class Evaluated:
    """All the text that a run is evaluated on, and that none of its phases may train on."""

    sets: dict[str, EvalSet]
    fingerprint: str  # of that text

    @property
    def sources(self) -> list[Samples]:
        return [source for each in self.sets.values() for source in each.sources]

    def passages(self, size: int) -> Passages:
        return Passages(EvalSet(self.sources).text(size), size)


@dataclass(frozen=True)
class TrainingData:
    """An endless stream of samples, of which any part can be built without the earlier ones."""

    tokenizer: Tokenizer
    fingerprint: str
    documents: int
    tokens: int
    token_counts: Ints  # [vocab]
    eval_sets: dict[str, EvalSet]
    sources: Sequence[Samples] = field(repr=False)
    weights: Sequence[float]  # one for each source, or none
    seed: int

    @property
    def samples_per_epoch(self) -> int:
        return int(self._slots[-1])

    def batches(
        self, step: int, global_batch_size: int, rank: int, size: int, micro_batches: int, corrupt: Corrupt = mask
    ) -> list[Batch]:
        """This rank's part of a step, counted from 0, as exactly `micro_batches` batches, which may be empty."""
        return micro_batches_of(self, step * global_batch_size, global_batch_size, rank, size, micro_batches, corrupt)

    def text(self, samples: int) -> tuple[Ints, Ints]:
        """The stream's first samples, of one epoch at most, unmasked: ids, and their places in their sequences."""
        batch = gather(self.sources, *self.locate(np.arange(min(samples, self.samples_per_epoch))), False, mask)
        batch.input_ids[batch.targets] = batch.labels
        return batch.input_ids, batch.position_ids

    def locate(self, positions: Ints) -> tuple[Ints, Ints, Keys]:
        """The source, the number in it, and the random key of the samples at these positions of the stream."""
        order_key, source_key, content_key = draw(self.seed, np.arange(3)[:, None])
        epoch, place = np.divmod(positions, self.samples_per_epoch)
        slot = permute(place, self.samples_per_epoch, draw(order_key, epoch))
        source = np.searchsorted(self._slots, slot, side="right") - 1
        numbers = slot - self._slots[source]
        if self.weights:
            # A source has more or fewer slots than samples, so it runs through epochs of its own.
            for each in np.unique(source).tolist():
                mine, count = source == each, len(self.sources[each])
                slots = self._slots[each + 1] - self._slots[each]
                own_epoch, own_place = np.divmod(epoch[mine] * slots + numbers[mine], count)
                numbers[mine] = permute(own_place, count, draw(draw(source_key, each), own_epoch))
        return source, numbers, draw(content_key, positions)

    @cached_property
    def _slots(self) -> Ints:
        """[sources + 1]: an epoch has a slot for each sample, divided among the sources by weight."""
        counts = np.array([len(source) for source in self.sources])
        if self.weights:
            shares = np.array(self.weights) / sum(self.weights)
            counts = np.maximum(np.rint(shares * counts.sum()), 1).astype(np.int64)
        return offsets_of(counts)


def micro_batches_of(
    order: TrainingData | Mixture, first: int, count: int, rank: int, size: int, micro_batches: int, corrupt: Corrupt
) -> list[Batch]:
    """This rank's part of the `count` samples from position `first` on."""
    share = np.arange(rank * count // size, (rank + 1) * count // size)
    source, numbers, keys = order.locate(first + share)
    parts = np.array_split(np.arange(len(share)), micro_batches)
    return [gather(order.sources, source[part], numbers[part], keys[part], True, corrupt) for part in parts]
