"""What a trained model says of unlabelled examples, for each task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special

from pretrain.data.arrays import Ints, offsets_of
from pretrain.data.read.delimited import Row
from pretrain.tasks.answer_head import best_spans
from pretrain.tasks.encoding import EncodedTexts, encode_texts
from pretrain.tasks.entities import Scheme
from pretrain.tasks.metrics import Floats
from pretrain.tasks.read.tag_spelling import OUTSIDE, with_prefixes
from pretrain.tasks.runner import Runner
from pretrain.tasks.token_checks import Rows, check_texts, check_words
from pretrain.tasks.trained import Trained
from pretrain.tasks.windows import equal_parts, listed_words, question_windows, words_in_text
from pretrain.tasks.words import word_offsets


@dataclass(frozen=True)
class Block:
    """Examples that are tokenized, which takes no device."""

    answer: Callable[[Runner], list[Sequence[Any]]]  # for each example, the values of its predictor's `columns`
    truncated: int = 0


@dataclass(frozen=True)
class Predictor:
    columns: tuple[str, ...]
    encode: Callable[[Rows], Block]
    check: Callable[[Rows], None]  # refuses a sample that the model cannot read, or would read otherwise in stock

    def rows(self, block: Block, run: Runner) -> list[Row]:
        return [dict(zip(self.columns, values, strict=True)) for values in block.answer(run)]


def predictor(model: Trained, *, takes_words: bool, windows: bool, prompt: str) -> Predictor:
    """With `windows`, a text for a classifier or an embedder is not cut. `prompt` is put before each text."""

    def prompted(rows: Rows) -> Rows:
        return [[prompt + first.strip(), *(text.strip() for text in rest)] for first, *rest in rows]

    def check(rows: Rows) -> None:
        check_texts(rows, model.setup)

    if takes_words:
        return Predictor(("tags",), lambda rows: _tags(model, rows), lambda rows: check_words(rows, model.setup))
    if model.task == "tags":
        return Predictor(("entities",), lambda rows: _entities(model, [text for (text,) in rows]), check)
    if model.task == "answers":
        return Predictor(("answer", "score", "start", "end"), lambda rows: _answers(model, rows), check)
    columns, finish = _OF_WHOLE_TEXTS[model.task]
    return Predictor(columns, lambda rows: _whole(model, prompted(rows), windows, finish), check)


Finish = Callable[[Trained, Floats, Ints], list[Sequence[Any]]]  # from the outputs of windows, and each text's count


def _whole(model: Trained, rows: Rows, windows: bool, finish: Finish) -> Block:
    setup = model.setup
    if windows and len(rows[0]) == 1:
        texts, counts = equal_parts(setup, [text for (text,) in rows])
    else:
        texts = encode_texts(setup.tokenizer, setup.config, list(zip(*rows, strict=True)), setup.max_length)
        counts = np.ones(len(rows), np.int64)
    width = len(model.head.labels) or getattr(model.network, "width", 0)
    return Block(lambda run: finish(model, _outputs(run, texts, width), counts), texts.truncated)


def _outputs(run: Runner, texts: EncodedTexts, width: int) -> Floats:
    return run.outputs(texts, width, lambda each: each).cpu().numpy().astype(np.float64)


def _mean(outputs: Floats, counts: Ints) -> Floats:
    means: Floats = np.add.reduceat(outputs, offsets_of(counts)[:-1]) / counts[:, None]
    return means


def _class(model: Trained, logits: Floats, counts: Ints) -> list[Sequence[Any]]:
    probabilities = _mean(scipy.special.softmax(logits, 1), counts)
    best = zip(probabilities.argmax(1).tolist(), probabilities.max(1).round(6).tolist(), strict=True)
    return [(model.head.labels[number], score) for number, score in best]


def _labels(model: Trained, logits: Floats, counts: Ints) -> list[Sequence[Any]]:
    """A text has a label if any of its windows has."""
    probabilities = scipy.special.expit(np.maximum.reduceat(logits, offsets_of(counts)[:-1]))
    chosen = ((np.flatnonzero(row > 0.5).tolist(), row) for row in probabilities)
    return [([model.head.labels[number] for number in own], row[own].round(6).tolist()) for own, row in chosen]


def _score(_model: Trained, scores: Floats, counts: Ints) -> list[Sequence[Any]]:
    return [(float(f"{score:.8g}"),) for score in _mean(scores, counts)[:, 0].tolist()]


def _vector(model: Trained, vectors: Floats, counts: Ints) -> list[Sequence[Any]]:
    means = _mean(vectors, counts)
    if model.setup.pooling.normalizes:  # a mean of unit vectors is shorter than they are
        lengths = _mean(np.linalg.norm(vectors, axis=1, keepdims=True), counts)
        means = means * lengths / (np.linalg.norm(means, axis=1, keepdims=True) + 1e-30)
    return [(vector,) for vector in means.round(7).tolist()]


_OF_WHOLE_TEXTS: dict[str, tuple[tuple[str, ...], Finish]] = {
    "classes": (("label", "score"), _class),
    "labels": (("labels", "scores"), _labels),
    "score": (("score",), _score),
    "search": (("vector",), _vector),
}


def _tags(model: Trained, sentences: Rows) -> Block:
    """A word that the tokenizer drops gets O, or else the first tag."""
    setup, labels = model.setup, model.head.labels
    texts = listed_words(setup.tokenizer, sentences, setup.max_length - 2).for_model(setup.config)

    def answer(run: Runner) -> list[Sequence[Any]]:
        dropped = OUTSIDE if OUTSIDE in labels else labels[0]
        tags = (labels[int(tag)] if score else dropped for tag, score in model.head.predict(run, texts).tolist())
        return [([next(tags) for _ in words],) for words in sentences]

    return Block(answer)


def _entities(model: Trained, raw: Sequence[str]) -> Block:
    """An entity's score is the mean of its words' probabilities."""
    setup, words = model.setup, [word_offsets(text) for text in raw]
    texts = words_in_text(setup.tokenizer, raw, words, setup.max_length - 2).for_model(setup.config)
    scheme, owners = Scheme(*with_prefixes(model.head.labels)), np.arange(len(raw)).repeat([*map(len, words)])

    def answer(run: Runner) -> list[Sequence[Any]]:
        tags, scores = model.head.predict(run, texts).cpu().numpy().astype(np.float64).T
        kept, spans = np.flatnonzero(scores), np.concatenate(words)
        # A word without a token of its own goes with the one before it.
        lasts = np.minimum(np.append(kept[1:], len(spans)), np.searchsorted(owners, owners[kept], "right")) - 1
        found: list[list[Row]] = [[] for _ in raw]
        attached = spans[kept[1:], 0] == spans[lasts[:-1], 1]
        entities = scheme.entities(tags[kept].astype(np.int64), owners[kept], attached) if len(kept) else set()
        for first, last, kind in sorted(entities):
            owner, start, end = owners[kept[first]], int(spans[kept[first], 0]), int(spans[lasts[last], 1])
            score, text = round(float(scores[kept[first : last + 1]].mean()), 6), raw[owner][start:end]
            found[owner].append({"start": start, "end": end, "label": scheme.types[kind], "score": score, "text": text})
        return [(own,) for own in found]

    return Block(answer)


def _answers(model: Trained, pairs: Rows) -> Block:
    contexts = [context for _, context in pairs]
    windows = question_windows(model.setup, [[question.strip(), context] for question, context in pairs])

    def answer(run: Runner) -> list[Sequence[Any]]:
        best = best_spans(run, windows, contexts, model.setup.answer_limits)
        spans = zip(contexts, best[:, :2].astype(int).tolist(), best[:, 2].round(6).tolist(), strict=True)
        return [(context[start:end], score, start, end) for context, (start, end), score in spans]

    return Block(answer, windows.texts.truncated)
