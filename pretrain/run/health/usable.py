"""Whether an evaluated model is of any use."""

import math

from pretrain.run.metric_rows import Row, eval_loss, further_losses, training_loss
from pretrain.run.state import RunState


def why_unusable(row: Row, state: RunState) -> str | None:
    """It must do no worse than a guess among all words, or than it did before this run.

    A model that is somewhat worse on held-out text alone has overfitted, or that text is foreign to it. It is kept.
    """
    loss, unigram = eval_loss(row), row.get("unigram_loss")
    if loss is None or unigram is None:  # the held-out text has nothing to predict
        return None
    if not all(map(math.isfinite, [loss, *(each for each, baseline in further_losses(row).values() if baseline)])):
        return "its held-out loss is not finite"
    guess = math.log(state.identity.model["vocab_size"])
    level = max(guess, unigram, eval_loss(state.eval_before or {}) or 0) + 1
    if loss > level * (3 if (training_loss(row) or 0) <= level else 1):
        return f"its held-out loss is {loss:.3g}, where a blind guess scores {guess:.3g}"
    return None
