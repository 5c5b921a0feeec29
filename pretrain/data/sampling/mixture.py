"""The order of samples from several sources, each of which keeps its position from one phase to the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pretrain.data.arrays import Ints, Keys, draw, permute
from pretrain.data.sampling.samples import Samples


@dataclass(frozen=True)
class Mixture:
    """Sources alternate as evenly as their shares allow, so each one's progress can be computed at any position."""

    sources: Sequence[Samples]
    shares: Sequence[int]  # in any unit
    streams: Sequence[int]  # for each source, its number in the whole run, which decides its shuffles
    consumed: Sequence[int]  # samples of each that earlier phases have taken
    first: int  # the position in the run at which this mixture begins
    seed: int

    def locate(self, positions: Ints) -> tuple[Ints, Ints, Keys]:
        """The source, the number in it, and the random key of the samples at these positions of the run."""
        order_key, source_key, content_key = draw(self.seed, np.arange(3)[:, None])
        source, numbers = np.zeros((2, len(positions)), np.int64)
        waiting, places = np.arange(len(positions)), positions - self.first
        for each, (share, total) in enumerate(self._turns()):
            if not len(waiting):
                break
            before = _scaled(places, share, total)
            mine = _scaled(places + 1, share, total) > before
            if mine.any():
                epoch, place = np.divmod(before[mine] + self.consumed[each], len(self.sources[each]))
                key = draw(source_key, self.streams[each]) if self.streams[each] else order_key
                source[waiting[mine]] = each
                numbers[waiting[mine]] = permute(place, len(self.sources[each]), draw(key, epoch))
            waiting, places = waiting[~mine], (places - before)[~mine]
        return source, numbers, draw(content_key, positions)

    def taken(self, count: int) -> list[int]:
        """How many of the mixture's first `count` samples come from each source."""
        counts = []
        for share, total in self._turns():
            counts.append(count * share // total)
            count -= counts[-1]
        return counts

    def _turns(self) -> Iterator[tuple[int, int]]:
        """A source takes its share of the positions that the sources before it have left."""
        total = sum(self.shares)
        for share in self.shares:
            yield share, max(1, total)
            total -= share


def _scaled(places: Ints, share: int, total: int) -> Ints:
    """floor(places * share / total), where that product may not fit in 64 bits."""
    rounds, rest = np.divmod(places, total)
    wide = rest.astype(object) if total >= 1 << 31 else rest
    result: Ints = rounds * share + (wide * share // total).astype(np.int64)
    return result
