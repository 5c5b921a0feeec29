"""A tag for each word, such as a named entity's or a part of speech."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretrain.data.arrays import Ints
from pretrain.tasks.heads import TagHead
from pretrain.tasks.metrics import ACCURACY, F1, MACRO_F1, PRECISION, RECALL, Statistics, f1_by_name
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.read.tag_spelling import OUTSIDE
from pretrain.tasks.read.tagged_sentences import read_tagged_sentences
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.task import Task, listed

log = logging.getLogger(__name__)


class Tags(Task):
    name = "tags"
    reported = (F1, PRECISION, RECALL, MACRO_F1, ACCURACY)

    def __init__(self, settings: TaskSettings) -> None:
        self.splits, has_prefixes = read_tagged_sentences(settings)
        found = {name: set(chain.from_iterable(examples.targets)) for name, examples in self.splits.items()}
        tags = sorted(found["train"], key=lambda tag: (tag != OUTSIDE, tag[2 * has_prefixes :], tag))
        # A tag that training never shows cannot be given, but is scored.
        every = [*tags, *sorted(set().union(*found.values()) - found["train"])]
        self._numbers = {tag: number for number, tag in enumerate(every)}
        self._scheme = Scheme(every, has_prefixes)
        self.head, self.description = TagHead(tags), {"tags": tags}
        self.summary = f"a tag for each word ({listed(tags, 'tags')})"
        self.metrics = (F1, MACRO_F1, PRECISION, RECALL, ACCURACY)
        if not (has_prefixes or OUTSIDE in every):
            self.metrics = (ACCURACY, F1, MACRO_F1, PRECISION, RECALL)
        if unseen := set(self._scheme.types) - set(Scheme(tags, has_prefixes).types):
            log.warning("%s lacks, and so the model will miss, %s", settings.train, listed(sorted(unseen), "types"))

    def questions(self, examples: Examples) -> list[list[Sequence[str]]]:
        return [[[" ".join(words)]] for words in examples.inputs]

    def kinds(self, examples: Examples) -> list[list[str]]:
        return examples.targets

    def targets(self, examples: Examples) -> Ints:
        """[words]"""
        return np.array([self._numbers[tag] for tags in examples.targets for tag in tags])

    def statistics(self, examples: Examples, predictions: NDArray[Any]) -> Statistics:
        """[sentences, types + 1, 3]: how many entities are right, guessed and actual. The last row counts words."""
        truth, lengths = self.targets(examples), np.array([len(words) for words in examples.inputs])
        sentence_of = np.repeat(np.arange(len(lengths)), lengths)
        guessed, actual = (self._scheme.entities(tags, sentence_of) for tags in (predictions, truth))
        counts = np.zeros((len(lengths), len(self._scheme.types) + 1, 3), np.int32)
        for column, entities in enumerate((guessed & actual, guessed, actual)):
            for first, _, kind in entities:
                counts[sentence_of[first], kind, column] += 1
        counts[:, -1] = np.stack([np.bincount(sentence_of, predictions == truth), lengths, lengths], 1)
        return counts

    def breakdown(self, statistics: Statistics) -> dict[str, Any]:
        return {"by_type": f1_by_name(self._scheme.types, statistics)}

    def complaint(self, statistics: Statistics) -> str | None:
        if statistics[:, :-1, 1].any():
            return None
        return "the model finds no entity in the test: try more --epochs or another --learning-rate"

    def answers(self, examples: Examples, predictions: NDArray[Any]) -> Iterator[dict[str, Any]]:
        guesses = (self.head.labels[number] for number in predictions.tolist())
        for words, tags in zip(examples.inputs, examples.targets, strict=True):
            yield {"tokens": words, "tags": tags, "predictions": [next(guesses) for _ in words]}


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

    def entities(self, tags: Ints, sentence_of: Ints) -> set[tuple[int, int, int]]:
        """The first word, last word and type of each."""
        kinds = self._type[tags]
        joined = self._goes_on[tags[:-1]] & self._joins[tags[1:]] & (np.diff(kinds) == 0) & (np.diff(sentence_of) == 0)
        firsts, lasts = (np.flatnonzero((kinds >= 0) & ~np.pad(joined, side)) for side in ((1, 0), (0, 1)))
        return set(zip(firsts.tolist(), lasts.tolist(), kinds[firsts].tolist(), strict=True))
