"""From a tag for each word to entities."""

from collections.abc import Sequence

import numpy as np

from pretrain.data.arrays import Flags, Ints
from pretrain.tasks.read.tag_spelling import OUTSIDE


class Scheme:
    """Which runs of tags are entities. With prefixes it reads them as conlleval and seqeval do, so I- can begin one.

    Without prefixes, a run of one tag is an entity if there is an O tag, and otherwise every word is one.
    """

    def __init__(self, tags: Sequence[str], has_prefixes: bool) -> None:
        plain = "I" if OUTSIDE in tags else "S"
        parts = [
            ("O", "") if tag == OUTSIDE else (tag[0], tag[2:] or "entity") if has_prefixes else (plain, tag)
            for tag in tags
        ]
        self.types = sorted({kind for _, kind in parts if kind})
        numbers = {kind: number for number, kind in enumerate(self.types)}
        self._type = np.array([numbers.get(kind, -1) for _, kind in parts])
        self._goes_on = np.array([prefix in "BIM" for prefix, _ in parts])  # the next word may belong to its entity
        self._joins = np.array([prefix in "IMEL" for prefix, _ in parts])  # it may belong to the last word's

    def entities(self, tags: Ints, sentence_of: Ints, attached: Flags | bool = False) -> set[tuple[int, int, int]]:
        """The first word, last word and type of each.

        `attached` has the words but the first that follow no space. They can go on with an entity that has ended.
        """
        kinds = self._type[tags]
        joined = (self._goes_on[tags[:-1]] | attached) & self._joins[tags[1:]]
        joined &= (np.diff(kinds) == 0) & (np.diff(sentence_of) == 0)
        firsts, lasts = (np.flatnonzero((kinds >= 0) & ~np.pad(joined, side)) for side in ((1, 0), (0, 1)))
        return set(zip(firsts.tolist(), lasts.tolist(), kinds[firsts].tolist(), strict=True))
