"""What question answering puts around the encoder: a start and an end score for each token, and the best span."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data.arrays import Ints, offsets_of
from pretrain.data.tokenize.tokenizer import LONGEST_WORD
from pretrain.errors import UserError
from pretrain.model import build_model
from pretrain.model.config_files import read_stock_values
from pretrain.model.io.huggingface import saved_for
from pretrain.model.networks import ANSWERING, Tagger
from pretrain.parallel import Group
from pretrain.tasks.heads import Head
from pretrain.tasks.runner import Runner
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.start import Start
from pretrain.tasks.text_setup import AnswerLimits, TextSetup
from pretrain.tasks.windows import QuestionWindows
from pretrain.tasks.words import word_offsets

_PARAMETERS, _PIPELINE = "task_specific_params", "question-answering"  # where config.json has a model's limits
_USUAL_LENGTH = 384  # of BERT's recipe for SQuAD
_COVERED = 0.99  # the share of the training answers that are within the longest that a model may give


def stored_limits(location: str) -> tuple[int, dict[str, Any]]:
    """The length of the model's windows, and those of its `AnswerLimits` that its config.json states."""
    every = read_stock_values(location).get(_PARAMETERS)
    own = every[_PIPELINE] if isinstance(every, dict) and isinstance(every.get(_PIPELINE), dict) else {}
    kinds = {"max_seq_len": int} | {each.name: type(each.default) for each in fields(AnswerLimits)}
    stated = {
        name: own[name] for name, kind in kinds.items() if type(own.get(name)) is kind and own[name] >= (kind is int)
    }
    return max(8, stated.pop("max_seq_len", _USUAL_LENGTH)), stated


@dataclass
class AnswerHead(Head):
    examples: Sequence[str] = ()  # the answers that it is trained on
    has_unanswerable: bool = False

    labels = ("start", "end")
    rate_at_128 = 5e-4

    def start(self, location: str, settings: TaskSettings, group: Group) -> Start:
        """A model that answers questions already goes on from its own output layer."""
        is_trained = group.on_root(lambda: saved_for(location, ANSWERING))
        if not (is_trained or settings.epochs):
            raise UserError(f"{location} has no head that answers questions: give --train and leave out --epochs 0")
        length, stated = group.on_root(lambda: stored_limits(location))
        start = Start(location, settings, group, usual_length=length)
        model = group.build(lambda: Tagger(build_model(start.config), len(self.labels), 0, ANSWERING))
        if is_trained:
            group.on_root(lambda: model.load(location))
            start.output_layer = model.out.state_dict()
        start.answer_limits = AnswerLimits(handle_impossible_answer=self.has_unanswerable)
        if not settings.epochs:
            start.answer_limits = replace(start.answer_limits, **stated)
        elif self.examples:
            covered = np.quantile(start.tokenizer.as_stock.encode_flat(self.examples)[1], _COVERED, method="higher")
            longest = max(AnswerLimits.max_answer_len, int(covered))
            start.answer_limits = replace(start.answer_limits, max_answer_len=longest)
        return start

    def new_model(self, start: Start, seed: int) -> Tagger:
        model = Tagger(start.encoder(seed), len(self.labels), seed + 1, ANSWERING)
        model.out.load_state_dict(start.output_layer, strict=False)
        return model

    def write_model(self, model: Tagger, setup: TextSetup, folder: Path) -> None:
        model.write(
            folder, **{_PARAMETERS: {_PIPELINE: {"max_seq_len": setup.max_length} | asdict(setup.answer_limits)}}
        )


def span_loss(run: Runner, windows: QuestionWindows, rows: Ints, targets: Ints) -> Tensor:
    """Summed over `rows`. `targets` is [rows, 2]: the places of the start and the end among each window's outputs."""
    logits, sizes = run(windows.texts, rows), np.diff(windows.firsts)[rows]
    offsets, owners = offsets_of(sizes), run.tensor(np.arange(len(rows)).repeat(sizes))
    bounds = run.tensor(offsets)
    shifted = logits - torch.segment_reduce(logits.detach(), "max", offsets=bounds, unsafe=True).index_select(0, owners)
    totals = torch.segment_reduce(shifted.exp(), "sum", offsets=bounds, unsafe=True).log()
    return (totals - shifted.gather(0, run.tensor(offsets[:-1, None] + targets))).sum() / 2


def best_spans(run: Runner, windows: QuestionWindows, contexts: Sequence[str], limits: AnswerLimits) -> NDArray[Any]:
    """Collective. [questions, 3]: each answer's start, end and probability. An empty span is no answer.

    As in BERT's recipe, the answer is the span with the highest sum of its start's and its end's logits. The empty span
    has the lowest such sum of any window's first token. A probability is that within its window.
    """
    logits = run.outputs(windows.texts, 2, lambda each: each).cpu().numpy().astype(np.float64)
    firsts, sizes = windows.firsts[:-1], np.diff(windows.firsts)
    most = np.maximum.reduceat(logits, firsts)
    log_totals = (most + np.log(np.add.reduceat(np.exp(logits - most.repeat(sizes, 0)), firsts))).sum(1)
    # Each is a sum of logits, a start, an end and a log probability.
    best, none = [(-np.inf, 0, 0, -np.inf)] * len(contexts), [(np.inf, 0, 0, 0.0)] * len(contexts)
    rows = zip(windows.owners, windows.places, np.split(logits, firsts[1:]), log_totals, strict=True)
    for owner, place, own, log_total in rows:
        none[owner] = min(none[owner], (own[0].sum(), 0, 0, own[0].sum() - log_total))
        if width := min(len(own) - 1, limits.max_answer_len):
            sums = own[1:, :1] + sliding_window_view(np.append(own[1:, 1], np.full(width - 1, -np.inf)), width)
            first, more = divmod(int(sums.argmax()), width)
            start, end = windows.spans[place + first, 0], windows.spans[place + first + more, 1]
            best[owner] = max(best[owner], (sums[first, more], start, end, sums[first, more] - log_total))
    chosen = map(max, best, none) if limits.handle_impossible_answer else best
    answers = zip(contexts, chosen, strict=True)
    return np.array([(*_whole_words(text, start, end), np.exp(log_p)) for text, (_, start, end, log_p) in answers])


def _whole_words(context: str, start: int, end: int) -> tuple[int, int]:
    before = max(0, start - LONGEST_WORD)
    words = before + word_offsets(context[before : end + LONGEST_WORD])
    touched = words[(words[:, 1] > start) & (words[:, 0] < end)]
    return (int(touched[0, 0]), int(touched[-1, 1])) if len(touched) else (start, end)
