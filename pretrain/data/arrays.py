"""Counter-based random numbers, and the few array operations that the rest of the package shares."""

import math
import mmap
import resource
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]
Flags = NDArray[np.bool_]

# Arrays, since converting a Python integer costs more than the arithmetic on a small batch.
_STEP, _FIRST_FACTOR, _SECOND_FACTOR, _1, _27, _30, _31 = (
    np.array(each, dtype=np.uint64)
    for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 1, 27, 30, 31)
)


def draw(keys: Keys | int, counters: NDArray[Any] | int) -> Keys:
    """Number `counters` of the SplitMix64 streams that start at `keys`. Each result can be used as a key too.

    It has no state and does not use NumPy's generators, whose streams may change between releases.
    """
    step = (np.array(counters, dtype=np.uint64, ndmin=1) + _1) * _STEP
    bits: Keys = np.asarray(keys, dtype=np.uint64) + step
    bits ^= bits >> _30
    bits *= _FIRST_FACTOR
    bits ^= bits >> _27
    bits *= _SECOND_FACTOR
    bits ^= bits >> _31
    return bits


def below(keys: Keys, limits: Ints | int) -> Ints:
    """Uniform integers in [0, limits)."""
    return (keys >> _1).view(np.int64) % limits


def chance(keys: Keys, probability: float) -> Flags:
    return (keys >> 11) < int(probability * 2**53)


def permute(positions: Ints, count: int, keys: Keys) -> Ints:
    """Each position's image under the permutation of range(count) that its key selects. Nothing is stored.

    A Feistel network permutes a square just larger than `count`; what lands outside is sent through again.
    """
    side = math.isqrt(count - 1) + 1
    high, low = np.divmod(positions, side)
    for round_keys in draw(keys, np.arange(6)[:, None]):
        high, low = low, (high + below(draw(round_keys, low), side)) % side
    result: Ints = high * side + low
    if (outside := result >= count).any():
        result[outside] = permute(result[outside], count, keys[outside])
    return result


def offsets_of(lengths: NDArray[Any]) -> Ints:
    """[n + 1] boundaries of n runs laid end to end."""
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Ints | int, lengths: Ints) -> Ints:
    """The ranges [start, start + length), laid end to end."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """In ascending order. `np.unique` hashes, which is ten times slower."""
    values = np.sort(values)
    return values.compress(np.append(True, values[1:] != values[:-1])[: len(values)])


def find(values: Keys, ascending: Keys) -> tuple[Flags, Ints]:
    """Which values are in a sorted array, and where."""
    if not len(ascending):
        return np.zeros(len(values), dtype=bool), np.zeros(len(values), dtype=np.int64)
    places = np.minimum(np.searchsorted(ascending, values), len(ascending) - 1)
    return ascending[places] == values, places


def mapped(path: Path, dtype: DTypeLike, at_random: bool = False) -> NDArray[Any]:
    """A file as a read-only array whose pages all processes of a node share."""
    if not path.stat().st_size:
        return np.empty(0, dtype=dtype)
    with path.open("rb") as file:
        if file.fileno() > 512:  # each mapping holds a descriptor, and a thousand shards need more than the usual limit
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * file.fileno())), hard))
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    # Reading ahead soon brings a small file into memory. In a huge one it only multiplies the traffic.
    if at_random and len(pages) > psutil.virtual_memory().total / 4:
        pages.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(pages, dtype=dtype)
