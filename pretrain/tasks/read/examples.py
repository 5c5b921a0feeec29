"""Labelled examples as every reader returns them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pretrain.data.arrays import Flags, Ints, draw
from pretrain.store.digests import digest


@dataclass(frozen=True)
class Examples:
    """Plain JSON values, so that they can be hashed for `compare`'s cache."""

    inputs: list[Sequence[str]]  # a text, a pair of texts, or a sentence's words
    targets: list[Any]  # a class, a score, labels, a tag for each word, or the relevant passages
    groups: list[int] | None = None  # examples that are not independent share a number, as one passage's queries do
    passages: list[str] = field(default_factory=list)  # all that a search chooses from
    seen: list[int] = field(default_factory=list)  # rows that are copies of examples of another split
    texts: list[str] = field(default_factory=list)  # that the words of `inputs` were cut from, if they were
    unaligned: int | None = None  # spans or answers in the file that do not fit their texts
    themselves: dict[str, int] = field(default_factory=dict)  # the number of each query that is also a passage

    def __len__(self) -> int:
        return len(self.inputs)

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.inputs, self.targets, self.passages, self.texts, self.themselves])

    @property
    def scored(self) -> Flags:
        """[examples]: those that have not been seen, or else all."""
        unseen = np.ones(len(self), bool)
        unseen[self.seen] = len(self.seen) == len(self)
        return unseen

    def shuffled_groups(self) -> Ints:
        """[scored examples]: the place of each one's group in a fixed random order of the groups."""
        groups = np.arange(len(self)) if self.groups is None else np.array(self.groups)
        places: Ints = np.unique(draw(0, groups[self.scored]), return_inverse=True)[1]
        return places

    def take(self, chosen: Flags) -> "Examples":
        rows = np.flatnonzero(chosen).tolist()
        inputs, targets, groups, texts = (
            [values[row] for row in rows] if values else []
            for values in list[Any]([self.inputs, self.targets, self.groups, self.texts])
        )
        return replace(self, inputs=inputs, targets=targets, groups=groups or None, texts=texts)


Splits = dict[str, Examples]  # under "train", "dev" and "test"
