"""What a run that began from a trained model has learned, and what it has forgotten."""

import math
from collections.abc import Iterable

from pretrain.run.health.facts import Facts
from pretrain.run.metric_rows import Row, eval_loss, loss_name

UNCHANGED = 0.01  # nats
_SHARES = {"eval_pair_accuracy": "Minimal pairs right", "eval_search_accuracy": "Sentences that find their passage"}


def eval_losses(row: Row, eval_sets: Iterable[str]) -> dict[str, float | None]:
    """By the name of the set. The first set's column has no suffix."""
    return {name: eval_loss(row, f"/{name}" * bool(n)) for n, name in enumerate(eval_sets)}


def before_and_after(row: Row, facts: Facts) -> list[str]:
    """A small table, or nothing for a model that started new. `row` is one with an evaluation."""
    if not facts.eval_before:
        return []
    width = max(map(len, facts.eval_sets))
    lines = [f"Held-out {loss_name(row)}, before training and at step {row['step']:,}:"]
    afters = eval_losses(row, facts.eval_sets)
    for name, value in eval_losses(facts.eval_before, facts.eval_sets).items():
        before, after = (math.nan if each is None else each for each in (value, afters[name]))
        word = "unchanged" if abs(after - before) < UNCHANGED else "learned" if after < before else "forgotten"
        lines.append(f"  {name:{width}}  {before:.3f} -> {after:.3f}  ({after - before:+.3f}, {word})")
    for column, title in _SHARES.items():
        first, last = (each.get(column) for each in (facts.eval_before, row))
        if first is not None and last is not None:
            lines.append(f"{title}: {first:.1%} -> {last:.1%}")
    return lines
