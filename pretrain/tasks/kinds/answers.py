"""The part of a context that answers a question, scored as SQuAD's own script scores it."""

import re
import string
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data.arrays import Ints
from pretrain.tasks.answer_head import AnswerHead, best_spans, span_loss
from pretrain.tasks.metrics import Statistics, mean_of_column
from pretrain.tasks.read.answers import read_answers
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.runner import Runner
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.task import Task, Tokenized
from pretrain.tasks.text_setup import AnswerLimits, TextSetup
from pretrain.tasks.token_checks import check_texts
from pretrain.tasks.windows import QuestionWindows, question_windows

_ARTICLES, _NO_PUNCTUATION = re.compile(r"\b(a|an|the)\b"), str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class _Windows(Tokenized):
    """`targets` is [windows, 2]: the places of the first answer's start and end among its outputs, or else 0."""

    windows: QuestionWindows
    contexts: list[str]
    limits: AnswerLimits


class Answers(Task):
    name = "answers"
    metrics = reported = (mean_of_column("f1", 0), mean_of_column("exact_match", 1))

    def __init__(self, settings: TaskSettings) -> None:
        self.splits, self.description = read_answers(settings), {}
        targets = self.splits[settings.first].targets
        unanswerable = targets.count([])
        self.head = AnswerHead([own[0][1] for own in targets if own], has_unanswerable=unanswerable > 0)
        self.summary = f"an answer in each question's context ({unanswerable:,} questions have none)"

    def describe_model(self, setup: TextSetup) -> dict[str, Any]:
        return {"max_answer_length": setup.answer_limits.max_answer_len}

    def kinds(self, examples: Examples) -> list[list[bool]]:
        return [[bool(own)] for own in examples.targets]

    def tokenize(self, examples: Examples, setup: TextSetup) -> Tokenized:
        check_texts(examples.inputs, setup)
        windows, tokens = question_windows(setup, examples.inputs), np.full((len(examples), 2), -1)
        for row, (own, (first, end)) in enumerate(zip(examples.targets, windows.contexts.tolist(), strict=True)):
            for start, text in own[:1]:
                starts, ends = windows.spans[first:end].T
                tokens[row] = (
                    first + ends.searchsorted(start, "right"),
                    first + starts.searchsorted(start + len(text)) - 1,
                )
        places = tokens[windows.owners] - windows.places[:, None] + 1
        is_inside = (places[:, 0] > 0) & (places[:, 0] <= places[:, 1]) & (places[:, 1] < np.diff(windows.firsts))
        contexts = [context for _, context in examples.inputs]
        return _Windows(windows.texts, places * is_inside[:, None], len(places), windows, contexts, setup.answer_limits)

    def loss_terms(self, data: Tokenized, rows: Ints) -> int:
        return len(rows)

    def loss(self, run: Runner, data: Tokenized, rows: Ints) -> Tensor:
        assert isinstance(data, _Windows)
        return span_loss(run, data.windows, rows, data.targets[rows])

    def predict(self, run: Runner, data: Tokenized) -> Tensor:
        assert isinstance(data, _Windows)
        return torch.from_numpy(best_spans(run, data.windows, data.contexts, data.limits))

    def statistics(self, examples: Examples, predictions: NDArray[Any]) -> Statistics:
        """[questions, 3]: the best F1 and exact match among the right answers, and whether any answer was given."""
        rows = []
        for guess, own in zip(_texts(examples, predictions), examples.targets, strict=True):
            words, truths = _words(guess), list(filter(None, (_words(text) for _, text in own))) or [[]]
            rows.append((max(_f1(words, truth) for truth in truths), words in truths, bool(guess)))
        return np.array(rows, np.float64)

    def complaint(self, statistics: Statistics) -> str | None:
        if statistics[:, 2].any():
            return None
        return "the model answers no question of the test: try more --epochs or another --learning-rate"

    def answers(self, examples: Examples, predictions: NDArray[Any]) -> Iterator[dict[str, Any]]:
        rows = zip(examples.inputs, examples.targets, _texts(examples, predictions), predictions[:, 2], strict=True)
        for (question, context), own, guess, probability in rows:
            yield {
                "question": question,
                "context": context,
                "answers": [text for _, text in own],
                "prediction": guess,
                "probability": round(float(probability), 6),
            }


def _texts(examples: Examples, predictions: NDArray[Any]) -> list[str]:
    spans = predictions[:, :2].astype(int).tolist()
    return [context[start:end] for (_, context), (start, end) in zip(examples.inputs, spans, strict=True)]


def _words(answer: str) -> list[str]:
    return _ARTICLES.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _f1(guess: list[str], truth: list[str]) -> float:
    return 2 * (Counter(guess) & Counter(truth)).total() / (len(guess) + len(truth)) if truth else float(not guess)
