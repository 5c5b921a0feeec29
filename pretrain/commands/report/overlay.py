"""Several reviews in one picture. Steps differ in size from run to run, so the curves go by tokens and by time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from pretrain.commands.report.plot import binned
from pretrain.commands.report.review import Review
from pretrain.run.metric_rows import eval_loss

_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_DASHES = ("-", "--", ":", "-.")
_TITLES = {
    "held-out": "Held-out loss",
    "timed": "Held-out loss, by time",
    "loss": "Training loss",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
}


def overlay(reviews: Sequence[Review], path: Path) -> None:
    figure = Figure(figsize=(12, 7 + 0.2 * (len(reviews) // 3)), layout="constrained")
    mosaic = [["held-out"] * 3 + ["timed"] * 3, ["loss"] * 2 + ["learning_rate"] * 2 + ["grad_norm"] * 2]
    axes = figure.subplot_mosaic(mosaic, height_ratios=[1.6, 1])  # type: ignore[arg-type]
    started = [each for each in reviews if each.steps]
    longest = max(each.seconds_so_far[-1] for each in started)
    unit, seconds = ("Hours", 3600) if longest > 7200 else ("Minutes", 60) if longest > 120 else ("Seconds", 1)
    handles = []
    for number, review in enumerate(started):
        colour, dashes = _COLOURS[number % len(_COLOURS)], _DASHES[number // len(_COLOURS) % len(_DASHES)]
        tokens, times, losses = _held_out(review)
        marker = "o" * (len(losses) < 60)
        for key, places in {"held-out": tokens, "timed": times / seconds}.items():
            axes[key].plot(places, losses, dashes, color=colour, marker=marker, markersize=4)
        for key, points in {"loss": 100, "learning_rate": 1500, "grad_norm": 100}.items():
            curve = binned(review.columns["total_tokens"], points), binned(review.columns[key], points)
            axes[key].plot(*curve, dashes, color=colour, linewidth=1.2)
        handles.append(axes["loss"].lines[-1])
    for key, each in axes.items():
        each.set_title(_TITLES[str(key)], loc="left", size=10)
        each.set_xlabel(f"{unit} in training steps" if key == "timed" else "Tokens", size=9)
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25)
        each.tick_params(labelsize=9)
        each.set_xlim(left=0)
        if key != "timed":
            each.xaxis.set_major_locator(MaxNLocator(5))
            each.xaxis.set_major_formatter(EngFormatter(sep=""))
        if each.dataLim.y1 > 30:  # one run that has diverged would flatten all others
            each.set_yscale("log")
        elif key == "learning_rate":
            each.yaxis.set_major_formatter("{x:g}")
    legend = figure.legend(handles, ["run"] * len(handles), loc="outside upper left", ncols=3, frameon=False)
    for text, review in zip(legend.get_texts(), started, strict=True):
        name = str(review.folder.path)  # set here, where neither a dollar sign nor a first underscore means anything
        text.set(text=name if len(name) < 44 else f"...{name[-40:]}", parse_math=False, size=9)
    figure.savefig(path, dpi=110)


def _held_out(review: Review) -> np.ndarray:
    """[3, evaluations]: the tokens and seconds so far, and the loss on the first set."""
    places = np.searchsorted(review.columns["step"], [row["step"] for row in review.evaluations]).clip(
        max=review.steps - 1
    )
    points = [
        (review.columns["total_tokens"][place], review.seconds_so_far[place], eval_loss(row))
        for place, row in zip(places, review.evaluations, strict=True)
    ]
    before = review.monitor.facts.eval_before
    return np.array([(0, 0, eval_loss(before))] * bool(before) + points, dtype=float).reshape(-1, 3).T
