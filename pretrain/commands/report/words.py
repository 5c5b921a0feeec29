"""A review as text."""

import math
import time

import numpy as np

from pretrain.commands.report.review import Review
from pretrain.run.health import Facts
from pretrain.run.health.change import UNCHANGED, before_and_after, eval_losses
from pretrain.run.metric_rows import Row, baseline, describe_further_losses, eval_accuracy, eval_loss, loss_name
from pretrain.units import counted, duration

_SILENT_SECONDS = 300  # a live job touches its lock every two; the rest is for clocks that disagree
_LITTLE = 0.1  # of the loss that word frequencies give


def describe(review: Review) -> list[str]:
    lines = [f"Run       {review.folder.path}: {_state(review)}"]
    if review.steps:
        lines += [*_learning(review), *_pace(review)]
        if not review.monitor.facts.phases:
            lines.append("Note      health.json is missing, so overfitting and the learning rate cannot be judged")
    lines += ["", f"Verdict: {verdict(review)}"]
    monitor = review.monitor
    standing = monitor.standing()
    for name in dict.fromkeys([*standing, *(warning.name for warning in review.warnings)]):
        latest = monitor.latest[name]
        first = next(warning.step for warning in review.warnings if warning.name == name)
        when = f"step {latest.step:,}" + (f", first at {first:,}" if first != latest.step else "")
        lines.append(f"  {'Warning' if name in standing else 'Earlier'}: {latest.title} ({when}): {latest.evidence}.")
        lines += [f"    {latest.remedy}"] if name in standing else []
    return lines


def verdict(review: Review) -> str:
    monitor = review.monitor
    if standing := monitor.standing():
        return f"{monitor.latest[standing[0]].title}."
    if review.status["state"] == "failed":
        return "the run failed, though its figures show no fault."
    earlier = f", after {counted(len(review.warnings), 'warning')}" if review.warnings else ""
    last, is_over = review.evaluations[-1] if review.evaluations else {}, review.status["state"] == "finished"
    if eval_loss(last) is None:
        doubt = "there is no held-out score" if is_over else "it is too early"
        return f"no fault{_so_far(earlier, is_over)}{earlier}, but {doubt} to say that the model learns."
    if shortfall := _shortfall(last, monitor.facts, "was learned" if is_over else "has been learned yet"):
        return f"no fault{_so_far(earlier, is_over)}{earlier}, but {shortfall}."
    return f"healthy{' now' * bool(earlier)}{earlier}."


def _so_far(earlier: str, is_over: bool) -> str:
    return " now" if earlier else "" if is_over else " so far"


def _shortfall(row: Row, facts: Facts, learned: str) -> str | None:
    """A model must be well ahead of word frequencies and, on one of the sets at least, of the one that it began as."""
    level, by = baseline(row)
    gain = 1 - (eval_loss(row) or 0) / (level or math.inf)
    if gain < _LITTLE:
        below = f"only {gain:.0%} below" if gain >= 0.01 else "about" if gain > -0.01 else "above"
        return f"little {learned}: the held-out loss is {below} that of {by}"
    before, now = (eval_losses(each, facts.eval_sets).values() for each in (facts.eval_before, row))
    gains = [old - new for old, new in zip(before, now, strict=True) if old is not None and new is not None]
    if gains and max(gains) < UNCHANGED:
        higher = "higher" if max(gains) <= -UNCHANGED else "no lower"
        return f"nothing {learned}: the held-out loss is {higher} than before training"
    return None


def state_of(review: Review) -> str:
    state, lock = str(review.status["state"]), review.folder.lock
    is_alive = lock.exists() and time.time() - lock.stat().st_mtime < _SILENT_SECONDS
    return "killed without notice" if state == "running" and not is_alive else state


def _state(review: Review) -> str:
    reason = f" ({review.status['reason']})" if review.status.get("reason") else ""
    return f"{state_of(review)} at step {review.step:,} of {review.monitor.facts.max_steps:,}{reason}"


def _learning(review: Review) -> list[str]:
    columns, facts = review.columns, review.monitor.facts
    losses, epochs = columns["loss"], _epochs(facts, review.step)
    recent = losses[-max(1, min(100, review.steps // 20)) :].mean()
    lines = [
        f"Training  {review.trained_loss} {losses[0]:.2f} -> {recent:.2f}, ".replace("nan", "not finite")
        + f"over {columns['tokens'].sum():,.0f} tokens"
        + (f" ({epochs})" if epochs else "")
    ]
    if scored := [row for row in review.evaluations if eval_loss(row) is not None]:
        last, best = scored[-1], min(scored, key=lambda row: eval_loss(row) or 0)
        lines.append(
            f"Held-out  {loss_name(last)} {eval_loss(last):.3f} at step {last['step']:,} ({baseline(last)[1]}: "
            f"{baseline(last)[0]:.3f}), accuracy {eval_accuracy(last):.1%}"
            + (f"; best {eval_loss(best):.3f} at step {best['step']:,}" if best is not last else "")
        )
        lines += [f"{'':10}{line}" for line in [*describe_further_losses(last), *before_and_after(last, facts)]]
    scale = f", loss scale now {columns['loss_scale'][-1]:g}" if columns["loss_scale"].max() > 1 else ""
    return [*lines, f"Updates   {columns['skipped'].sum():,.0f} of {review.steps:,} skipped for overflow{scale}"]


def _epochs(facts: Facts, step: int) -> str:
    """One count, or one for each stretch of phases with the same text."""
    begun, counts = [each for each in facts.phases if each.first_step < step], []
    for phase, following in zip(begun, [*begun[1:], None], strict=False):
        count = phase.epochs(following.first_step if following else step)
        if not (count and following and math.isclose(count, following.epochs(following.first_step) or 0)):
            counts.append(f"{count:.3g} epochs" if count else "other text")
    return ", then ".join(counts)


def _pace(review: Review) -> list[str]:
    columns = review.columns
    later = slice(min(1, review.steps - 1), None)  # the first step warms up
    seconds = columns["seconds"][later]
    line = (
        f"Speed     {columns['tokens'][later].sum() / seconds.sum():,.0f} tokens/s, {duration(seconds.mean())} a step"
    )
    compute, data = (np.nansum(columns[name][later]) / seconds.sum() for name in ("compute_seconds", "data_seconds"))
    if compute:
        rest = max(0, 1 - compute - data)
        line += f": {compute:.0%} computing, {rest:.0%} in exchange and update, {data:.0%} waiting for data"
    left = review.monitor.facts.max_steps - columns["step"][-1]
    if left <= 0 or review.status["state"] == "failed":
        return [line]
    return [line, f"Left      {counted(int(left), 'step')}, about {duration(left * seconds[-1000:].mean())}"]
