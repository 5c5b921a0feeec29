"""A tag for each word, such as a named entity's or a part of speech. A word's first piece stands for it."""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data import Tokenizer
from pretrain.data.arrays import Ints, offsets_of, ranges
from pretrain.errors import UserError
from pretrain.model import Encoder
from pretrain.model.io.huggingface import save_tokenizer, write_folder
from pretrain.tasks.encoding import Encoded, framed
from pretrain.tasks.kinds.heads import Tagger
from pretrain.tasks.kinds.metrics import f1_by_name, f1_metrics
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.read.tagged_sentences import OUTSIDE, read_tagged_sentences
from pretrain.tasks.runner import Runner
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.start import Start
from pretrain.tasks.task import Scores, Task, Tokenized, listed

log = logging.getLogger(__name__)


class Tags(Task):
    name = "tags"
    rate_at_128 = 5e-4

    def __init__(self, settings: TaskSettings) -> None:
        self.splits, has_prefixes = read_tagged_sentences(settings)
        found = {name: set(chain.from_iterable(examples.targets)) for name, examples in self.splits.items()}
        self._tags = sorted(found["train"], key=lambda tag: (tag != OUTSIDE, tag[2 * has_prefixes :], tag))
        # A tag that training never shows cannot be given, but is scored.
        every = [*self._tags, *sorted(set().union(*found.values()) - found["train"])]
        self._numbers = {tag: number for number, tag in enumerate(every)}
        self._scheme = Scheme(every, has_prefixes)
        self.metrics = ("f1", "macro_f1", "precision", "recall", "accuracy")
        if not (has_prefixes or OUTSIDE in every):
            self.metrics = ("accuracy", *self.metrics[:-1])
        types = self._scheme.types
        if unseen := set(types) - set(Scheme(self._tags, has_prefixes).types):
            log.warning("%s lacks, and so the model will miss, %s", settings.train, listed(sorted(unseen), "types"))

    def describe(self) -> dict[str, Any]:
        return {"tags": self._tags}

    def summary(self) -> str:
        return f"a tag for each word ({listed(self._tags, 'tags')})"

    def tokenize(self, examples: Examples, start: Start) -> Tokenized:
        texts = windows(start.tokenizer, examples.inputs, start.max_length - 2)
        if not len(texts):
            raise UserError(f"the tokenizer of {start.location} drops every word, such as {examples.inputs[0][0]!r}")
        return Tokenized(texts, self._flat(examples), len(texts))

    def new_model(self, encoder: Encoder, start: Start, seed: int) -> Tagger:
        return Tagger(encoder, len(self._tags), seed)

    def terms(self, data: Tokenized, rows: Ints) -> int:
        return len(data.texts.batch(rows).targets)

    def loss(self, run: Runner, data: Tokenized, rows: Ints) -> Tensor:
        tags = run.tensor(data.targets[data.texts.batch(rows).labels])
        return F.cross_entropy(run(data.texts, rows), tags, reduction="sum")

    def predict(self, run: Runner, data: Tokenized) -> NDArray[Any]:
        """[words]. One that the tokenizer drops gets the first tag, which is O where there is one."""
        tags = run.outputs(data.texts, (len(data.targets), 1), lambda logits: logits.argmax(1, keepdim=True))
        return tags[:, 0].int().cpu().numpy()

    def outcomes(self, examples: Examples, predictions: NDArray[Any]) -> NDArray[Any]:
        """[sentences, types + 1, 3]: how many entities are right, guessed and actual. The last row counts words."""
        truth, lengths = self._flat(examples), np.array([len(words) for words in examples.inputs])
        sentence_of = np.repeat(np.arange(len(lengths)), lengths)
        guessed, actual = (self._scheme.entities(tags, sentence_of) for tags in (predictions, truth))
        counts = np.zeros((len(lengths), len(self._scheme.types) + 1, 3), np.int32)
        for column, entities in enumerate((guessed & actual, guessed, actual)):
            for first, _, kind in entities:
                counts[sentence_of[first], kind, column] += 1
        counts[:, -1] = np.stack([np.bincount(sentence_of, predictions == truth), lengths, lengths], 1)
        return counts

    def scores(self, outcomes: NDArray[Any]) -> Scores:
        counts = outcomes.sum(0)
        return f1_metrics(counts[:-1]) | {"accuracy": float(counts[-1, 0] / counts[-1, 2])}

    def breakdown(self, outcomes: NDArray[Any]) -> dict[str, Any]:
        return {"by_type": f1_by_name(self._scheme.types, outcomes.sum(0)[:-1])}

    def complaint(self, outcomes: NDArray[Any]) -> str | None:
        if outcomes[:, :-1, 1].any():
            return None
        return "the model finds no entity in the test: try more --epochs or another --learning-rate"

    def answers(self, examples: Examples, predictions: NDArray[Any]) -> Iterator[dict[str, Any]]:
        guesses = (self._tags[number] for number in predictions.tolist())
        for words, tags in zip(examples.inputs, examples.targets, strict=True):
            yield {"tokens": words, "tags": tags, "predictions": [next(guesses) for _ in words]}

    def save(self, model: Tagger, start: Start, folder: Path) -> None:
        names = {"id2label": dict(enumerate(self._tags)), "label2id": {tag: self._numbers[tag] for tag in self._tags}}
        kind = start.config.stock_class("ForTokenClassification")
        write_folder(folder, start.config, model.stock_weights(), architectures=[kind], **names)
        save_tokenizer(start.tokenizer, start.config, folder, start.max_length)
        if _marks_spaces(start.tokenizer):
            _add_prefix_space(folder)

    def _flat(self, examples: Examples) -> Ints:
        return np.array([self._numbers[tag] for tags in examples.targets for tag in tags])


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


def windows(tokenizer: Tokenizer, sentences: Sequence[Sequence[str]], room: int) -> Encoded:
    """Sequences in which each word's first piece is marked once, with the word's number.

    A sentence of over `room` pieces becomes windows that overlap by half, and a word is marked in the one whose middle
    is nearest.
    """
    distinct: dict[str, int] = {}
    words = np.array([distinct.setdefault(word, len(distinct)) for sentence in sentences for word in sentence])
    space = " " * _marks_spaces(tokenizer)
    pieces, sizes = tokenizer.encode_flat([word and space + word for word in distinct])
    ids = pieces[ranges(offsets_of(sizes)[words], sizes[words])].astype(np.int64)
    word_starts = offsets_of(sizes[words])
    marks, kept = np.full(len(ids), -1), np.flatnonzero(sizes[words])
    marks[word_starts[kept]] = kept

    spans = []  # where each window begins and ends, and where its own words do
    bounds = word_starts[offsets_of(np.array([len(sentence) for sentence in sentences]))].tolist()
    for first, end in pairwise(bounds):
        starts = [*range(first, end - room, room // 2), max(first, end - room)]
        cuts = [first, *((a + b + room) // 2 for a, b in pairwise(starts)), end]
        spans += [(start, min(start + room, end), *cuts[n : n + 2]) for n, start in enumerate(starts)]
    table, marks_before = np.array(spans), offsets_of(marks >= 0)
    begins, ends, own_from, own_to = table[marks_before[table[:, 3]] > marks_before[table[:, 2]]].T
    lengths = ends - begins
    places = ranges(begins, lengths)
    is_own = (own_from.repeat(lengths) <= places) & (places < own_to.repeat(lengths))
    return framed(tokenizer, ids[places], lengths, np.where(is_own, marks[places], -1))


def _marks_spaces(tokenizer: Tokenizer) -> bool:
    """Byte-level vocabularies, such as RoBERTa's, spell a word in running text with the space before it."""
    bare, spaced = tokenizer.encode(["a", " a"])
    return not np.array_equal(bare, spaced) and tokenizer.token(spaced[0]).startswith("Ġ")


def _add_prefix_space(folder: Path) -> None:
    """The stock tokenizer then splits a list of words as training did."""
    pipeline, config = (
        json.loads((folder / name).read_bytes()) for name in ("tokenizer.json", "tokenizer_config.json")
    )
    for step in pipeline["pre_tokenizer"].get("pretokenizers", [pipeline["pre_tokenizer"]]):
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = config["add_prefix_space"] = True
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
