"""Question answering with stock `transformers` alone, as in BERT's recipe for SQuAD."""

import gzip
import json
import re
import statistics
import string
from pathlib import Path
from typing import Any

import numpy as np
import torch

Questions = list[dict[str, Any]]


def read_questions(path: Path) -> Questions:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        paragraphs = [each for article in json.load(file)["data"] for each in article["paragraphs"]]
    return [own | {"context": each["context"]} for each in paragraphs for own in each["qas"]]


def windows_of(tokenizer: Any, questions: Questions, length: int = 384, overlap: int = 128) -> list[dict[str, Any]]:
    """Each with its question's number as `owner`, and the characters of its context's tokens as `spans`."""
    encoded = tokenizer(
        [each["question"].strip() for each in questions],
        [each["context"] for each in questions],
        truncation="only_second",
        max_length=length,
        stride=overlap,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    owners, offsets = encoded.pop("overflow_to_sample_mapping"), encoded.pop("offset_mapping")
    return [
        {
            "inputs": {name: values[row] for name, values in encoded.items()},
            "owner": owner,
            "spans": {place: offsets[row][place] for place, part in enumerate(encoded.sequence_ids(row)) if part == 1},
        }
        for row, owner in enumerate(owners)
    ]


def with_positions(window: dict[str, Any], questions: Questions) -> dict[str, Any]:
    """For training. A window that lacks the first answer points to its first token."""
    spans, first, last = window["spans"], 0, 0
    for answer in questions[window["owner"]]["answers"][:1]:
        start, end = answer["answer_start"], answer["answer_start"] + len(answer["text"])
        if spans[min(spans)][0] <= start and end <= spans[max(spans)][1]:
            first = min(place for place, span in spans.items() if span[1] > start)
            last = max(place for place, span in spans.items() if span[0] < end)
    return window["inputs"] | {"start_positions": first, "end_positions": last}


@torch.inference_mode()
def best_answers(model: Any, tokenizer: Any, questions: Questions, longest: int) -> list[str]:
    """The span of up to `longest` tokens with the highest sum of logits, in batches that are sorted by length."""
    windows = sorted(windows_of(tokenizer, questions), key=lambda each: len(each["inputs"]["input_ids"]))
    best = [(-np.inf, "")] * len(questions)
    for start in range(0, len(windows), 32):
        batch = windows[start : start + 32]
        outputs = model.eval()(**tokenizer.pad([each["inputs"] for each in batch], return_tensors="pt"))
        for window, starts, ends in zip(batch, outputs.start_logits.numpy(), outputs.end_logits.numpy(), strict=True):
            places, owner = np.array(list(window["spans"])), window["owner"]
            lengths = places - places[:, None]
            sums = np.where((lengths >= 0) & (lengths < longest), starts[places, None] + ends[places], -np.inf)
            first, last = places[[*np.unravel_index(sums.argmax(), sums.shape)]]
            text = questions[owner]["context"][window["spans"][first][0] : window["spans"][last][1]]
            best[owner] = max(best[owner], (sums.max(), text))
    return [text for _, text in best]


def squad_scores(questions: Questions, guesses: list[str]) -> dict[str, float]:
    """By the rules of SQuAD 2.0's script."""

    def words(text: str) -> list[str]:
        kept = "".join(letter for letter in text.lower() if letter not in string.punctuation)
        return re.sub(r"\b(a|an|the)\b", " ", kept).split()

    def f1(truth: list[str], guess: list[str]) -> float:
        if not (common := sum(min(truth.count(word), guess.count(word)) for word in set(truth))):
            return float(truth == guess)
        return statistics.harmonic_mean([common / len(guess), common / len(truth)])

    truths = [[own for each in question["answers"] if (own := words(each["text"]))] or [[]] for question in questions]
    pairs = list(zip(truths, map(words, guesses), strict=True))
    return {
        "f1": statistics.fmean(max(f1(truth, guess) for truth in own) for own, guess in pairs),
        "exact_match": statistics.fmean(guess in own for own, guess in pairs),
    }
