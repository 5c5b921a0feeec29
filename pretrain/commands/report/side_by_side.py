"""Several reviews as one table, with the settings in which the runs differ."""

from collections.abc import Sequence
from typing import Any

from pretrain.commands.report.review import Review
from pretrain.commands.report.words import state_of, verdict
from pretrain.config.request import Request
from pretrain.errors import UserError
from pretrain.run.metric_rows import baseline, eval_accuracy, eval_loss
from pretrain.units import duration

_WIDEST = 40  # characters of a setting's value


def side_by_side(reviews: Sequence[Review]) -> list[str]:
    header = ["run", "state", "step", "tokens", "time", "held-out loss", "accuracy", "verdict"]
    lines = _aligned([header, *map(_row, reviews)])
    if differences := _differences(reviews):
        lines += ["", *_aligned([["setting", *(str(each.folder.path) for each in reviews)], *differences])]
    if names := [str(each.folder.path) for each in reviews if _is_scored_by_its_generator(each)]:
        lines += [
            "",
            f"The loss and accuracy of {', '.join(names)} are those of a generator, and do not rank the model itself.",
            "`compare` scores any models on a task.",
        ]
    # The same targets under the same counts of words give the same figure.
    baselines = [baseline(each.evaluations[-1])[0] or 0 for each in reviews if each.evaluations]
    if baselines and max(baselines) - min(baselines) > 1e-4:
        lines += [
            "",
            "These runs differ in their text, tokenizer or masks, so their losses may not be comparable.",
            "`evaluate` scores models with one tokenizer on the same masks, and `compare` scores any models on a task.",
        ]
    return lines


def _is_scored_by_its_generator(review: Review) -> bool:
    return any("eval_generator_loss" in row for row in review.evaluations[-1:])


def _row(review: Review) -> list[str]:
    last = review.evaluations[-1] if review.evaluations else {}
    scores = ["-", "-"]
    if (loss := eval_loss(last)) is not None:
        scores = [f"{loss:.3f}" + f" at {last['step']:,}" * (last["step"] != review.step), f"{eval_accuracy(last):.1%}"]
    work = (
        [f"{review.columns['total_tokens'][-1]:,.0f}", duration(review.seconds_so_far[-1])]
        if review.steps
        else ["-", "-"]
    )
    place = [str(review.folder.path), state_of(review), f"{review.step:,}/{review.monitor.facts.max_steps:,}"]
    return [*place, *work, *scores, verdict(review).removesuffix(".")]


def _differences(reviews: Sequence[Review]) -> list[list[str]]:
    configs = [_config(each) for each in reviews]
    names = dict.fromkeys(name for config in configs for name in config if name != "output_dir")
    differing = [name for name in names if len({repr(config[name]) for config in configs if name in config}) > 1]
    return [[name, *(_shown(config.get(name)) for config in configs)] for name in differing]


def _config(review: Review) -> dict[str, Any]:
    try:
        return Request.of({}, str(review.folder.config.absolute())).file.values
    except (UserError, OSError):  # a copy of a run may have only its metrics
        return {}


def _shown(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
    return f"...{text[3 - _WIDEST :]}" if len(text) > _WIDEST else text or "-"


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
