"""A few held-out passages with their masks filled in, to show people what the model has learned."""

from typing import NamedTuple

import numpy as np
import torch

from pretrain.data import Batch, EvalSet, Tokenizer
from pretrain.data.tokenizer import SENTENCE
from pretrain.model import Inputs
from pretrain.trainer.masked_lm import MaskedLMEngine

LEGEND = "Masks in held-out text, filled in as [guess], or [guess ≠ truth] where wrong"
_CANDIDATES = 48  # samples to choose from
_LONGEST = 22  # tokens


class _Passage(NamedTuple):
    merit: float
    batch: Batch
    start: int
    stop: int


class Examples:
    """The passages are chosen for being easy to read, before any model sees them, and stay the same all run."""

    def __init__(self, eval_set: EvalSet, tokenizer: Tokenizer, count: int = 3) -> None:
        self._tokenizer = tokenizer
        found = filter(None, map(self._best_passage, eval_set.batches(0, 1, 1, _CANDIDATES)))
        self._passages = sorted(found, key=lambda passage: -passage.merit)[:count]

    def filled(self, engine: MaskedLMEngine) -> list[str]:
        """Not collective."""
        model, ops, lines = engine.model, engine.ops, []
        model.eval()  # the trainer switches back at its next step
        for passage in self._passages:
            with torch.no_grad(), engine.forward_context():
                inputs = Inputs.of(passage.batch, engine.device)
                features = model.word_features(model(inputs, ops), inputs, ops)
                logits = torch.cat([ops.word_logits(each, *model.decoder) for each in features.split(ops.logit_rows)])
            guesses = logits[:, : self._tokenizer.vocab_size].argmax(1).tolist()
            lines.append(self._written(passage, dict(zip(passage.batch.mlm_positions.tolist(), guesses, strict=True))))
        return lines

    def _best_passage(self, batch: Batch) -> _Passage | None:
        """Best is a whole sentence of plain words with two or three of them masked."""
        tokenizer, ids = self._tokenizer, _unmasked(batch)[:512]
        kinds, ordinary = tokenizer.breaks(ids), tokenizer.ordinary[ids]
        whole = (kinds > 0) & np.append(kinds[1:] > 0, True)
        texts = [tokenizer.decode([each]).strip() for each in ids]
        plain = whole & np.array([text.isalpha() for text in texts])
        opens = ordinary & ~np.char.startswith(texts, "##")  # a window may begin in the middle of a word
        masked = np.isin(np.arange(len(ids)), batch.mlm_positions)
        ends = np.append(np.flatnonzero(~ordinary | (kinds == SENTENCE)), len(ids))
        passages = []
        for start in np.flatnonzero(opens & ((kinds == SENTENCE) | ~np.roll(ordinary, 1))).tolist():
            end = stop = int(ends[ends > start][0])
            if end > start + _LONGEST:
                stop = start + 1 + int(np.append(0, np.flatnonzero(kinds[start + 1 : start + _LONGEST + 1]))[-1])
            if masks := masked[start:stop].sum():
                words = plain[start:stop]
                merit = 2 * words.mean() + words[masked[start:stop]].mean() - abs(masks - 2.5) / 4
                merit += (kinds[start] == SENTENCE) / 2 + (stop == end) / 4 + min(stop - start, 14) / 7
                passages.append(_Passage(float(merit), batch, start, stop))
        return max(passages, key=lambda passage: passage.merit, default=None)

    def _written(self, passage: _Passage, guesses: dict[int, int]) -> str:
        """Decoding ever longer beginnings gives each token the spacing that it has in running text."""
        decode, ids, line, done = self._tokenizer.decode, _unmasked(passage.batch), "", ""
        for place in range(passage.start, passage.stop):
            so_far = decode(ids[passage.start : place + 1]).rstrip("\ufffd")  # a token may end inside a character
            piece, done = so_far[len(done) :], so_far
            if place in guesses:
                guess, truth = (decode([each]).strip() for each in (guesses[place], ids[place]))
                inside = guess if guesses[place] == ids[place] else f"{guess} ≠ {truth}"
                piece = f"{' ' * piece[:1].isspace()}[{inside.replace('##', '')}]"
            line += piece
        return " ".join("".join(each if each.isprintable() else " " for each in line).split())


def _unmasked(batch: Batch) -> np.ndarray:
    ids = batch.input_ids.copy()
    ids[batch.mlm_positions] = batch.mlm_labels
    return ids
