"""A few held-out passages with their masks filled in, to show people what the model has learned."""

import numpy as np

from pretrain.data import Tokenizer, TrainingData
from pretrain.data.arrays import Ints
from pretrain.model import Inputs
from pretrain.objectives import Objective

_PASSAGES, _LONGEST = 3, 22  # tokens in each


def filled_masks(objective: Objective, data: TrainingData) -> list[str]:
    """Not collective. The passages are the same all run."""
    lines = []
    for batch in next(iter(data.eval_sets.values())).batches(0, 1, 1, _PASSAGES, objective.corrupt):
        if len(batch.targets):
            with objective.evaluating():
                guesses = objective.guesses(Inputs.of(batch, objective.device), data.tokenizer.vocab_size)
            batch.input_ids[batch.targets] = batch.labels
            lines.append(
                _passage(batch.input_ids, dict(zip(batch.targets.tolist(), guesses, strict=False)), data.tokenizer)
            )
    return lines


def _passage(ids: Ints, guesses: dict[int, tuple[int, str]], tokenizer: Tokenizer) -> str:
    """The words around the middle mask. Decoding ever longer beginnings gives each token its spacing."""
    middle, ordinary = list(guesses)[len(guesses) // 2], tokenizer.ordinary[ids]
    start = max(middle - _LONGEST // 2, np.flatnonzero(~ordinary[:middle])[-1] + 1)
    start += np.argmax(tokenizer.word_starts(ids)[start : middle + 1])
    line = done = ""
    for place in range(start, min(start + _LONGEST, middle + np.argmin(ordinary[middle:]))):
        so_far = tokenizer.decode(ids[start : place + 1]).rstrip("\ufffd")  # a token may end inside a character
        piece, done = so_far[len(done) :], so_far
        if place in guesses:
            word, note = guesses[place]
            guess, truth = (tokenizer.decode([each]).strip() for each in (word, ids[place]))
            piece = f"{' ' * piece[:1].isspace()}[{guess if word == ids[place] else f'{guess} ≠ {truth}'}{note}]"
        line += piece.replace("##", "")
    return " ".join("".join(each if each.isprintable() else " " for each in line).split())
