"""The large collectives, all in place on contiguous one-dimensional tensors."""

from collections.abc import Callable

from torch import Tensor

Wait = Callable[[], object]


def done() -> None:
    """The `Wait` of an operation that has already finished."""


class Transport:
    """The base class, for one rank, does nothing. Rank r's part of a tensor is the r-th of `size` equal slices."""

    name = "nothing"
    overlaps = False  # whether a reduction can proceed while the backward pass computes
    favours_sharding = False  # whether a reduce-scatter and an all-gather together cost no more than an allreduce

    def all_reduce(self, tensor: Tensor) -> Wait:
        """Start summing over ranks."""
        return done

    def reduce_scatter(self, tensor: Tensor) -> Wait:
        """Start summing over ranks. Only this rank's part is meaningful afterwards."""
        return done

    def all_gather(self, tensor: Tensor) -> None:
        """Fill in the other ranks' parts."""

    def broadcast(self, tensor: Tensor) -> None:
        """Take rank 0's values."""
