"""Labelled examples as every reader returns them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pretrain.data.arrays import Ints, draw
from pretrain.store.digests import digest


@dataclass(frozen=True)
class Examples:
    """Plain JSON values, so that they can be hashed for `compare`'s cache."""

    inputs: list[Sequence[str]]  # a text, a pair of texts, or a sentence's words
    targets: list[Any]  # a class, a score, labels, a tag for each word, or the relevant passages
    groups: list[int] | None = None  # examples that are not independent share a number, as one passage's queries do
    passages: list[str] = field(default_factory=list)  # all that a search chooses from

    def __len__(self) -> int:
        return len(self.inputs)

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.inputs, self.targets, self.passages])

    def shuffled_groups(self) -> Ints:
        """[examples]: the place of each one's group in a fixed random order of the groups."""
        groups = np.arange(len(self)) if self.groups is None else np.array(self.groups)
        places: Ints = np.unique(draw(0, groups), return_inverse=True)[1]
        return places

    def hold_out(self) -> "Splits":
        """A tenth of the groups as dev, but a fifth of few and 2,000 at most. The choice does not depend on --seed."""
        places = self.shuffled_groups()
        count = places.max() + 1
        held = places < np.clip(count / 10, min(count / 5, 200), 2000)
        return {"train": self._take(np.flatnonzero(~held)), "dev": self._take(np.flatnonzero(held))}

    def _take(self, rows: Ints) -> "Examples":
        inputs, targets = ([values[row] for row in rows] for values in (self.inputs, self.targets))
        return Examples(inputs, targets, self.groups and [self.groups[row] for row in rows], self.passages)


Splits = dict[str, Examples]  # under "train", "dev" and "test"
