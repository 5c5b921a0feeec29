"""A comparison as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrain.units import counted

_COLOURS = {"better": "#009E73", "worse": "#C0392B", "unclear": "#707070", None: "#0072B2"}


def table(result: dict[str, Any], names: Sequence[str]) -> str:
    rows = [["model", "rate", result["metric"], "95% interval", "difference", "95% interval", "verdict"]]
    for name, model in zip(names, result["models"], strict=True):
        rates = sorted(filter(None, model["learning_rates"]))
        rate = " to ".join(f"{each:g}" for each in dict.fromkeys(rates[:1] + rates[-1:])) or "-"
        rows.append([name, rate, f"{model['mean']:.4f}", "{:.4f} to {:.4f}".format(*model["interval"]), "", "", ""])
        if "verdict" in model:
            bounds = "{:+.4f} to {:+.4f}".format(*model["difference_interval"])
            rows[-1][4:] = f"{model['difference']:+.4f}", bounds, model["verdict"]
    if any("in_corpus" in model for model in result["models"]):
        shares = (f"{model['in_corpus']:.1%}" if "in_corpus" in model else "unknown" for model in result["models"])
        rows = [[*row, cell] for row, cell in zip(rows, ["test text in its corpus", *shares], strict=True)]
    return "\n".join([*aligned(rows), f"The intervals are over {_basis(result)}."])


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def draw(result: dict[str, Any], names: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.7 + 0.45 * len(names)), layout="constrained")
    scores, differences = figure.subplots(1, 2, sharey=True)
    for place, model in enumerate(result["models"]):
        colour = _COLOURS[model.get("verdict")]
        scores.plot(model["scores"], [place] * len(model["scores"]), "|", color="black", markersize=11, alpha=0.5)
        scores.plot(model["interval"], [place] * 2, "-", model["mean"], place, "o", color=_COLOURS[None])
        if "verdict" in model:
            differences.plot(
                model["difference_interval"], [place] * 2, "-", model["difference"], place, "o", color=colour
            )
            above = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center", "color": colour, "size": 9}
            differences.annotate(model["verdict"], (model["difference"], place), **above)
    differences.axvline(0, color="black", linewidth=0.8)
    scores.set_yticks(
        range(len(names)), [name if len(name) < 50 else f"...{name[-46:]}" for name in names], parse_math=False
    )
    scores.set_ylim(len(names) - 0.5, -0.5)
    scores.set_title(f"{result['metric']}: the mean, and a tick for each seed", loc="left", size=10)
    differences.set_title("Difference from the first model", loc="left", size=10)
    for axes in (scores, differences):
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False, labelsize=9)
        axes.grid(axis="x", alpha=0.25)
    figure.supxlabel(f"95% intervals over {_basis(result)}", size=9)
    figure.savefig(path, format="png", dpi=110)


def _basis(result: dict[str, Any]) -> str:
    seeds, unseen = len(result["seeds"]), result["test_examples"] - result["test_seen"]
    noun = "unseen test example" if unseen and result["test_seen"] else "test example" if unseen else "training example"
    return f"{seeds} seeds and " * (seeds > 1) + counted(unseen or result["test_examples"], noun)
