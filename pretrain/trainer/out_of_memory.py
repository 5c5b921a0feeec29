"""Running out of GPU memory, as an event that all ranks learn of together and can recover from."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from pretrain.errors import UserError
from pretrain.parallel import Group

T = TypeVar("T")


class SharedOutOfMemoryError(torch.OutOfMemoryError):
    """Raised on every rank at the same point, before any weight has changed."""


class Shortage:
    """Holds one rank's error back while that rank finishes the collectives that the others are in."""

    def __init__(self) -> None:
        self.message: str | None = None  # not the error, whose traceback would keep the activations

    @contextmanager
    def caught(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            self.message = str(error)

    def raise_on_all(self, group: Group) -> None:
        """Collective. Does nothing if no rank ran out."""
        if message := next(filter(None, group.gather(self.message)), None):
            raise SharedOutOfMemoryError(message)


def halving_until_it_fits(attempt: Callable[[], T], halve: Callable[[], bool]) -> T:
    """Collective. `halve` makes the micro-batches smaller, and returns False if they hold one sample already."""
    while True:
        try:
            return attempt()
        except SharedOutOfMemoryError as error:
            cause = ". ".join(str(error).split(". ")[:2])
        gc.collect()
        if not halve():
            raise UserError(
                f"even a micro-batch of one sample does not fit the GPU ({cause}): lower --max-seq-length or, in "
                "training, add --activation-checkpointing or --zero"
            )
        torch.cuda.empty_cache()
