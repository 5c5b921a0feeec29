"""The time-to-loss benchmark's plot: a row for each model, against tokens and against seconds."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from benchmarks.time_to_loss_records import BASELINES, Point


def draw(curves: dict[str, dict[str, list[Point]]], path: Path) -> None:
    figure = Figure(figsize=(10, 0.4 + 3.2 * len(curves)), layout="constrained")
    rows = figure.subplots(len(curves), 2, sharey="row", squeeze=False)
    for (model, of_model), row in zip(curves.items(), rows, strict=True):
        for axes, measure in zip(row, ("tokens", "seconds"), strict=True):
            for name, points in of_model.items():
                known = [point for point in points if getattr(point, measure)]
                style, label = ("s--", f"{name}, during its best run") if name in BASELINES else ("o-", name)
                axes.plot([getattr(p, measure) for p in known], [p.loss for p in known], style, label=label, ms=4)
            if any(len(line.get_xdata()) for line in axes.lines):
                axes.set_xscale("log")
                axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=EngFormatter(sep=""))
                axes.xaxis.set_minor_formatter(NullFormatter())
            axes.set_xlabel(measure)
            axes.grid(alpha=0.3)
        row[0].set_ylabel(f"{model}: held-out masked loss")
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)
