"""A micro-batch as tensors on the model's device."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data.batch import Batch

_BUCKET = 32  # padded attention rounds lengths up to a multiple of this


def send(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True)
class Bucket:
    """Sequences of about one length, padded by repeating their last token."""

    queries: Tensor  # [sequences, most queries], indices
    keys: Tensor  # [sequences, most keys], indices
    real_keys: Tensor | None  # [sequences, 1, 1, most keys]; None when nothing is padded


@dataclass(frozen=True)
class Layout:
    """Which queries see which keys: sequence i has queries cu_seqlens_q[i]:cu_seqlens_q[i + 1], and keys likewise."""

    cu_seqlens_q: NDArray[np.int64]
    cu_seqlens_k: NDArray[np.int64]
    device: torch.device

    @cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        """Flash attention takes int32, the CPU kernel int64."""
        kind = np.int64 if self.device.type == "cpu" else np.int32
        return send(self.cu_seqlens_q.astype(kind), self.device), send(self.cu_seqlens_k.astype(kind), self.device)

    @cached_property
    def longest(self) -> tuple[int, int]:
        return int(np.diff(self.cu_seqlens_q).max()), int(np.diff(self.cu_seqlens_k).max())

    @property
    def bounds(self) -> tuple[int, int]:
        """`longest`, rounded up to values that many batches share."""
        queries, keys = (1 << max(5, (count - 1).bit_length()) for count in self.longest)
        return queries, keys

    @cached_property
    def buckets(self) -> tuple[list[Bucket], Tensor]:
        """The buckets, and where each real query is among all their padded ones."""
        query_counts, key_counts = np.diff(self.cu_seqlens_q), np.diff(self.cu_seqlens_k)
        sizes = (key_counts - 1) // _BUCKET
        buckets, places, before = [], np.empty(self.cu_seqlens_q[-1], np.int64), 0
        for size in np.unique(sizes):
            chosen = np.flatnonzero(sizes == size)
            queries, real_queries = _padded(self.cu_seqlens_q[chosen], query_counts[chosen])
            keys, real_keys = _padded(self.cu_seqlens_k[chosen], key_counts[chosen])
            places[queries[real_queries]] = before + np.flatnonzero(real_queries)
            before += queries.size
            mask = None if real_keys.all() else send(real_keys[:, None, None, :], self.device)
            buckets.append(Bucket(send(queries, self.device), send(keys, self.device), mask))
        return buckets, send(places, self.device)


def _padded(starts: NDArray[np.int64], counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    steps, counts = np.arange(counts.max()), counts[:, None]
    return starts[:, None] + np.minimum(steps, counts - 1), steps < counts


@dataclass(frozen=True)
class Tokens:
    """What an encoder takes."""

    input_ids: Tensor  # [tokens]
    token_type_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens], from 0
    read: Tensor | None  # [read]: the tokens whose output is wanted; None for all
    all_layout: Layout  # every token is a query
    read_layout: Layout  # only the tokens that are read are


@dataclass(frozen=True)
class Inputs(Tokens):
    """The tokens that are read are the targets and each sequence's first."""

    target_rows: Tensor  # [targets], indices into `read`
    first_rows: Tensor  # [sequences], indices into `read`
    labels: Tensor  # [targets]
    pair_labels: Tensor  # [sequences], or empty
    noise: Tensor  # [tokens], or empty

    @classmethod
    def of(cls, batch: Batch, device: torch.device) -> Self:
        """`batch` must hold a sequence. All shapes are computed on the host, so the device is never waited for."""
        read = np.union1d(batch.offsets[:-1], batch.targets)
        read_offsets = np.searchsorted(read, batch.offsets)
        arrays = [
            batch.input_ids,
            batch.token_type_ids,
            batch.position_ids,
            read,
            np.searchsorted(read, batch.targets),
            read_offsets[:-1],
            batch.labels,
            batch.pair_labels,
            batch.noise,
        ]
        joined = send(np.concatenate(arrays, dtype=np.int64), device)
        ids, types, positions, rows, *rest = joined.split([len(a) for a in arrays])
        layouts = Layout(batch.offsets, batch.offsets, device), Layout(read_offsets, batch.offsets, device)
        return cls(ids, types, positions, rows, *layouts, *rest)

    @property
    def targets(self) -> Tensor:
        """[targets], indices into the tokens."""
        return self.target_rows if self.read is None else self.read.index_select(0, self.target_rows)

    def at_every_token(self) -> Self:
        """The same, with every token read."""
        if self.read is None:
            return self
        return replace(self, read=None, target_rows=self.targets, first_rows=self.read.index_select(0, self.first_rows))

    def tensors(self) -> list[Tensor]:
        """All that the GPU kernels read."""
        fields = [value for value in vars(self).values() if isinstance(value, Tensor)]
        return [*fields, *self.all_layout.offsets, *self.read_layout.offsets]
