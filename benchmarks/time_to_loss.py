"""How much training a recipe needs for a held-out loss, against Hugging Face's `Trainer` at its best learning rate.

    python -m benchmarks.time_to_loss --data corpus/ --models tiny mini --output-dir time-to-loss

Every run takes the same samples in the same order. Stock `transformers` scores every saved model on the same masks.
Finished runs are kept in results.jsonl, so the same command carries on after an interruption, or only plots again.
"""

import argparse
import json
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.time_to_loss_records import BASELINES, Point, Run

WIDTHS = {"tiny": 128, "mini": 256, "small": 512, "base": 768, "large": 1024}
_SHARES = (1 / 40, 1 / 20, 1 / 10, 1 / 4, 1 / 2)  # a recipe's runs, of the baselines' steps
_MOST_RATES = 6


Results = dict[Run, dict[str, Any]]


def read_results(folder: Path) -> Results:
    path = folder / "results.jsonl"
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {Run(**row["run"] | {"data": tuple(row["run"]["data"])}): row for row in rows}


def best_loss(result: dict[str, Any]) -> float:
    """A baseline that has begun to overfit is credited with its best saved model."""
    return float(min(point["loss"] for point in result["points"]))


def sweep(run: Run, results: Results) -> list[Run]:
    """Three rates a factor of 2 apart, and more for as long as the best is at an end."""
    middle = BASELINES[run.recipe] * 2.0 ** -((WIDTHS[run.model] // 128).bit_length() - 1)
    runs = [replace(run, rate=middle * factor) for factor in (0.5, 1, 2)]
    while len(runs) < _MOST_RATES and all(each in results for each in runs):
        best = min(runs, key=lambda each: best_loss(results[each]))
        assert best.rate is not None
        if best == runs[0]:
            runs.insert(0, replace(run, rate=best.rate / 2))
        elif best == runs[-1]:
            runs.append(replace(run, rate=best.rate * 2))
        else:
            break
    return runs


def plan(options: argparse.Namespace, model: str, recipe: str, results: Results) -> list[Run]:
    """The runs of one curve, as far as `results` settle them."""
    task = tuple(options.data), options.batch_size, options.length, options.seed, options.device
    run = Run(recipe, model, options.steps, None, *task)
    if recipe in BASELINES:
        if options.rates_from is None:
            return sweep(run, results)
        tuned = read_results(options.rates_from)
        tried = [each for each in tuned if (each.recipe, each.model, each.timing) == (recipe, model, False)]
        if not tried:
            raise SystemExit(f"{options.rates_from} has no run of {recipe} on {model}")
        return [replace(run, rate=min(tried, key=lambda each: best_loss(tuned[each])).rate)]
    shares = _SHARES[-2:] if recipe == "neighbours" else _SHARES
    return [replace(run, steps=steps) for steps in sorted({max(2, round(share * options.steps)) for share in shares})]


def timing_run(run: Run, options: argparse.Namespace) -> Run:
    return replace(run, steps=options.timing_steps, rate=1e-4 if run.recipe in BASELINES else None, timing=True)


def curve(runs: list[Run], options: argparse.Namespace, results: Results) -> tuple[list[Point], float | None]:
    """A baseline's is its best run as it goes, with that run's rate. A recipe's is the ends of its runs."""
    timed, rate = results.get(timing_run(runs[0], options)), None
    if runs[0].recipe in BASELINES:
        runs = [min(runs, key=lambda each: best_loss(results[each]))]
        rate = runs[0].rate

    def seconds(result: dict[str, Any], point: dict[str, Any]) -> float | None:
        if result["alone"] or timed is None:
            return point["seconds"] if result["alone"] else None
        return float(timed["points"][-1]["seconds"] + (point["steps"] - options.timing_steps) * timed["step_seconds"])

    return [
        Point(point["steps"], point["tokens"], seconds(results[run], point), point["loss"])
        for run in runs
        for point in results[run]["points"]
    ], rate


def summary(curves: dict[str, list[Point]]) -> Iterator[str]:
    """For each rival's best loss, each recipe's shortest run that is as good. Nothing is interpolated."""
    for rival in (name for name in curves if name in BASELINES or name == "neighbours"):
        target = min(curves[rival], key=lambda point: point.loss)
        for name in (name for name in curves if name != rival and name not in BASELINES):
            start = f"{name} against {rival}'s {target.loss:.3f} at {target.steps} steps:"
            if point := next((point for point in curves[name] if point.loss <= target.loss), None):
                time = f", {point.seconds / target.seconds:.3f} of the time" if point.seconds and target.seconds else ""
                yield f"{start} {point.loss:.3f} at {point.steps}; {point.steps / target.steps:.3f} of the steps{time}"
            else:
                yield f"{start} not reached in {curves[name][-1].steps}"


def _work(run: Run, folder: Path, jobs: int) -> dict[str, Any]:
    from benchmarks.time_to_loss_runs import execute  # in the workers, which alone need torch

    return execute(run, folder, jobs)


def complete(options: argparse.Namespace, results: Results) -> None:
    """Make the runs that `results` lack."""

    def wanted() -> list[Run]:
        runs = [
            run for model in options.models for name in options.recipes for run in plan(options, model, name, results)
        ]
        return sorted(runs, key=lambda run: -run.steps)

    def timings() -> list[Run]:
        shared = (run for run in wanted() if not results[run]["alone"] and options.timing_steps)
        return list(dict.fromkeys(timing_run(run, options) for run in shared))

    for runs, jobs in ((wanted, options.jobs), (timings, 1)):
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            pending: dict[Future[dict[str, Any]], Run] = {}
            while missing := [run for run in runs() if run not in results]:
                for run in missing:
                    if run not in pending.values() and len(pending) < jobs:
                        pending[pool.submit(_work, run, options.output_dir, jobs)] = run
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    run = pending.pop(future)
                    results[run] = row = {"run": asdict(run), "alone": jobs == 1, **future.result()}
                    with (options.output_dir / "results.jsonl").open("a") as file:
                        print(json.dumps(row), file=file)
                    figure = (
                        f"{1e3 * row['step_seconds']:.1f} ms a step" if run.timing else f"loss {best_loss(row):.3f}"
                    )
                    print(f"{run.model} {run.recipe}, {run.steps} steps, rate {row['rate']:g}: {figure}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", nargs="+", required=True, help="the corpus, as for training")
    add("--models", nargs="+", default=["tiny"], choices=WIDTHS)
    add(
        "--recipes",
        nargs="+",
        default=[*BASELINES, "neighbours", "fast"],
        help="hf-bert, hf-modernbert, neighbours (that start with AdamW at 2e-3), or any name or file for --config",
    )
    add("--steps", type=int, default=2400, help="of the baselines; recipes get a fortieth to a half of them")
    add("--batch-size", type=int, default=32)
    add("--length", type=int, default=128)
    add("--seed", type=int, default=0)
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cpu computes in fp32, and cuda in bf16")
    add("--rates-from", type=Path, help="skip the sweeps, and take the best rates from this earlier --output-dir")
    add("--jobs", type=int, default=1, help="runs at once; above 1, seconds are scaled from a short run made alone")
    add("--timing-steps", type=int, default=100, help="the length of that run; 0 leaves the seconds out")
    add("--output-dir", type=Path, default=Path("time-to-loss"))
    options = parser.parse_args(argv)
    if min(options.steps, options.jobs) < 1:
        parser.error("--steps and --jobs must be positive")

    options.output_dir.mkdir(parents=True, exist_ok=True)
    results = read_results(options.output_dir)
    complete(options, results)
    curves: dict[str, dict[str, list[Point]]] = {model: {} for model in options.models}
    for model, of_model in curves.items():
        print(f"\n{model}")
        for name in options.recipes:
            of_model[name], rate = curve(plan(options, model, name, results), options, results)
            cells = (
                f"{p.steps}: {p.loss:.3f}" + (f" ({p.seconds:.1f} s)" if p.seconds else "") for p in of_model[name]
            )
            print(f"  {name}{f' at {rate:g}' if rate else ''}  {'  '.join(cells)}")
        for line in summary(of_model):
            print(f"  {line}")

    from benchmarks.time_to_loss_plot import draw

    draw(curves, options.output_dir / "time-to-loss.png")
    print(f"\nThe plot is {options.output_dir / 'time-to-loss.png'}")


if __name__ == "__main__":
    main()
