"""A review as one picture."""

import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from pretrain.commands.report.review import Review
from pretrain.commands.report.words import verdict
from pretrain.run.health.change import eval_losses

_BLUE, _RED, _GREY = "#0072B2", "#C0392B", "#707070"
_SET_COLOURS = ("#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#000000")
_POINTS = 1500


def draw(review: Review, path: Path) -> None:
    figure = Figure(figsize=(12, 7), layout="constrained")
    axes = figure.subplot_mosaic([["loss"] * 4, ["rate", "norm", "scale", "time"]], height_ratios=[2.2, 1], sharex=True)
    colour = _RED if review.monitor.standing() else "black"
    title = textwrap.fill(f"{review.folder.path.absolute().name}: {verdict(review)}", 110)
    figure.suptitle(title, x=0.01, ha="left", weight="bold", color=colour, parse_math=False)
    _losses(axes["loss"], review)
    columns, steps = review.columns, binned(review.columns["step"])
    for key, name in {"rate": "learning_rate", "norm": "grad_norm", "scale": "loss_scale"}.items():
        axes[key].plot(steps, binned(columns[name]), color=_BLUE, linewidth=1)
        axes[key].set_title(name.replace("_", " ").replace("grad", "gradient").capitalize(), loc="left", size=10)
    axes["rate"].yaxis.set_major_formatter("{x:g}")
    axes["norm"].set_ylim(bottom=0)
    axes["scale"].set_yscale("log", base=2)
    axes["scale"].set_ylim(columns["loss_scale"].min() / 4, columns["loss_scale"].max() * 4)
    _step_time(axes["time"], review)
    for each in axes.values():
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25)
        each.tick_params(labelbottom=True, labelsize=9)
        each.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 2.5, 5, 10]))
        each.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supxlabel("Step", size=10)
    figure.savefig(path, dpi=110)


def _losses(axes: Axes, review: Review) -> None:
    steps, losses, facts = review.columns["step"], review.columns["loss"], review.monitor.facts
    axes.set_title(review.trained_loss.capitalize(), loc="left", size=10)
    axes.plot(binned(steps), binned(losses), color=_BLUE, alpha=0.25, linewidth=0.8)
    coarse = max(50, min(300, review.steps // 20))
    axes.plot(binned(steps, coarse), binned(losses, coarse), color=_BLUE, label="training")
    rows = [{"step": 0, **facts.eval_before}] * bool(facts.eval_before) + review.evaluations
    for number, name in enumerate(facts.eval_sets if rows else ()):
        values = np.array([eval_losses(row, facts.eval_sets)[name] for row in rows], dtype=float)
        label = f"held-out: {name}" if facts.has_eval_data else "held-out"
        colour, marker = _SET_COLOURS[number % len(_SET_COLOURS)], "o" * (len(rows) < 60)
        axes.plot(
            np.array([row["step"] for row in rows]), values, color=colour, marker=marker, markersize=5, label=label
        )
    unigram = rows[-1].get("unigram_loss") if rows else facts.unigram_loss
    # A trained model is so far below that the line would only flatten its curves.
    if unigram and not (facts.eval_before and np.nanmax(losses, initial=0) < unigram - 1):
        axes.axhline(unigram, color=_GREY, linestyle="--", linewidth=1, label="word frequencies alone")
    if np.nanmax(losses, initial=0) > 30:
        axes.set_yscale("log")
    for number, warning in enumerate(review.warnings):
        axes.axvline(warning.step, color=_RED, linewidth=1, linestyle=":")
        is_late = warning.step > 0.7 * steps[-1]
        place, side = (warning.step, 0.03 + 0.06 * (number % 8)), "right" if is_late else "left"
        axes.text(*place, f" {warning.title} ", transform=axes.get_xaxis_transform(), color=_RED, size=9, ha=side)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, frameon=False, fontsize=9, borderaxespad=0)


def _step_time(axes: Axes, review: Review) -> None:
    later = slice(min(1, review.steps - 1), None)  # the first step warms up, and would dwarf the rest
    names = ("step", "seconds", "compute_seconds", "data_seconds")
    steps, whole, compute, data = (np.nan_to_num(binned(review.columns[name][later], 100)) for name in names)
    parts = {"compute": compute, "exchange": np.maximum(0, whole - compute - data), "data": data}
    axes.stackplot(steps, *parts.values(), labels=list(parts), colors=(_BLUE, *_SET_COLOURS[:2]), linewidth=0)
    axes.set_ylim(0, 1.3 * whole.max() or 1)
    axes.set_title("Seconds a step", loc="left", size=10)
    axes.legend(loc="upper center", ncols=3, frameon=False, fontsize=8, handlelength=0.8, columnspacing=1)


def binned(values: NDArray[np.float64], points: int = _POINTS) -> NDArray[np.float64]:
    """At most `points` means of neighbouring values, leaving out NaN."""
    starts, known = np.arange(0, len(values), -(-len(values) // points)), np.isfinite(values)
    with np.errstate(invalid="ignore"):
        means: NDArray[np.float64] = np.add.reduceat(np.where(known, values, 0), starts) / np.add.reduceat(
            known.astype(float), starts
        )
    return means
