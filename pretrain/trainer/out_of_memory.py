"""When one rank runs out of GPU memory, all ranks raise at the same point, so that they can retry together."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from pretrain.errors import UserError
from pretrain.parallel import Group

T = TypeVar("T")


class SharedOutOfMemoryError(torch.OutOfMemoryError):
    """Raised on every rank at the same point, before any weight has changed."""


class Shortage:
    """Defers a rank's out-of-memory error until it has finished the collectives that the other ranks are in."""

    def __init__(self) -> None:
        self.message: str | None = None  # not the error, whose traceback would keep the activations alive

    def attempt(self, work: Callable[[], object]) -> None:
        try:
            work()
            return
        except torch.OutOfMemoryError as error:
            self.message = str(error)
        _release_memory()  # NCCL allocates outside torch's cache

    def raise_on_all(self, group: Group) -> None:
        """Collective. Does nothing if no rank ran out."""
        if message := next(filter(None, group.gather(self.message)), None):
            raise SharedOutOfMemoryError(message)


def on_all_ranks_or_none(work: Callable[[], T], group: Group) -> T:
    """Collective, though `work` must not be. If that runs out of memory on any rank, all raise."""
    results: list[T] = []
    (shortage := Shortage()).attempt(lambda: results.append(work()))
    shortage.raise_on_all(group)
    return results[0]


def halving_until_it_fits(attempt: Callable[[], T], halve: Callable[[], bool]) -> T:
    """Collective. `halve` makes the micro-batches smaller, and returns False if they hold one sample already."""
    while True:
        try:
            return attempt()
        except SharedOutOfMemoryError as error:
            cause = ". ".join(str(error).split(". ")[:2])
        if not halve():
            raise UserError(
                f"even a micro-batch of one sample does not fit the GPU ({cause}): lower --max-seq-length or, in "
                "training, add --activation-checkpointing or --zero"
            )
        _release_memory()


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
