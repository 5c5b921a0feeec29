"""A tag for each word, such as a named entity's or a part of speech."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretrain.data.arrays import Ints, offsets_of
from pretrain.errors import UserError
from pretrain.tasks.entities import Scheme
from pretrain.tasks.heads import TagHead
from pretrain.tasks.metrics import ACCURACY, F1, MACRO_F1, PRECISION, RECALL, Statistics, f1_by_name
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.read.tag_spelling import OUTSIDE, with_prefixes
from pretrain.tasks.read.tagged_sentences import read_tagged_sentences
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.task import Task, Tokenized, listed
from pretrain.tasks.text_setup import TextSetup

log = logging.getLogger(__name__)

_LEARNS_PARTS = 256  # from this width on. At 128, the parts of words cost more than they gain


class Tags(Task):
    name = "tags"
    head: TagHead
    reported = (F1, PRECISION, RECALL, MACRO_F1, ACCURACY)

    def __init__(self, settings: TaskSettings, trained: Sequence[str] = ()) -> None:
        self.splits, has_prefixes = read_tagged_sentences(settings)
        found = {name: set(chain.from_iterable(examples.targets)) for name, examples in self.splits.items()}
        tags = sorted(found[settings.first], key=lambda tag: (tag != OUTSIDE, tag[2 * has_prefixes :], tag))
        if trained:
            tags = _of_the_model(trained, Scheme(tags, has_prefixes).types, has_prefixes, settings)
        # A tag that training never shows cannot be given, but is scored.
        inner = {tag: f"I{tag[1:]}" if has_prefixes and tag != OUTSIDE else tag for tag in tags}
        self._every = every = [*tags, *sorted(set(inner.values()).union(*found.values()).difference(tags))]
        self._numbers = {tag: number for number, tag in reversed(list(enumerate(every)))}
        self._inner = np.array([self._numbers[inner[tag]] for tag in tags])  # the tag that goes on with each
        self._outside = tags.index(OUTSIDE) if OUTSIDE in tags else 0
        self._scheme = Scheme(every, has_prefixes)
        self.head, self.description = TagHead(tags), {"tags": tags}
        self.summary = f"a tag for each word ({listed(tags, 'tags')})"
        self.metrics = (F1, MACRO_F1, PRECISION, RECALL, ACCURACY)
        if not (has_prefixes or OUTSIDE in every):
            self.metrics = (ACCURACY, F1, MACRO_F1, PRECISION, RECALL)
        if unseen := set(self._scheme.types) - set(Scheme(tags, has_prefixes).types):
            source = settings.train or "the model's training"
            log.warning("%s lacks, and so the model will miss, %s", source, listed(sorted(unseen), "types"))

    def questions(self, examples: Examples) -> list[list[Sequence[str]]]:
        return [[[" ".join(words)]] for words in examples.inputs]

    def kinds(self, examples: Examples) -> list[list[str]]:
        return examples.targets

    def targets(self, examples: Examples) -> Ints:
        """[words]"""
        return np.array([self._numbers[tag] for tags in examples.targets for tag in tags])

    def tokenize(self, examples: Examples, setup: TextSetup) -> Tokenized:
        """Training on lists of words also teaches the further parts of a word, which `predict` finds in raw text."""
        targets = self.targets(examples)
        if examples.texts:
            texts = self.head.encode_raw(examples.texts, setup)
        elif examples is self.splits.get("train") and setup.config.hidden_size >= _LEARNS_PARTS:
            inner = self._inner[targets]
            texts = self.head.encode(examples.inputs, setup, in_parts=inner < len(self.head.labels))
            targets = np.concatenate([targets, inner])
        else:
            texts = self.head.encode(examples.inputs, setup)
        return Tokenized(texts, targets, len(texts))

    def statistics(self, examples: Examples, predictions: NDArray[Any]) -> Statistics:
        """[sentences, types + 1, 3]: how many entities are right, guessed and actual. The last row counts words."""
        predictions = self._guesses(examples, predictions)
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
        guesses = (self._every[number] for number in self._guesses(examples, predictions).tolist())
        for words, tags in zip(examples.inputs, examples.targets, strict=True):
            yield {"tokens": words, "tags": tags, "predictions": [next(guesses) for _ in words]}

    def _guesses(self, examples: Examples, predictions: NDArray[Any]) -> Ints:
        """[words]. One without a token of its own gets O, but in a raw text it goes on with the word before it."""
        has_token = predictions[:, 1] > 0
        tags = np.where(has_token, predictions[:, 0], self._outside).astype(np.int64)
        if examples.texts:
            has_token[offsets_of(np.array([len(words) for words in examples.inputs]))[:-1]] = True
            leader = np.maximum.accumulate(np.arange(len(tags)) * has_token)
            tags = np.where(has_token, tags, self._inner[tags[leader]])
        return tags


def _of_the_model(
    trained: Sequence[str], types: Sequence[str], has_prefixes: bool, settings: TaskSettings
) -> list[str]:
    tags, are_prefixed = with_prefixes(trained)
    if are_prefixed != has_prefixes or set(types).isdisjoint(Scheme(tags, are_prefixed).types):
        raise UserError(f"{settings.test} has {listed(types, 'types')}, but the model has {listed(trained, 'tags')}")
    return tags
