"""Fine-tune each model at its best rate with every seed, and judge it against the first."""

import itertools
import json
import logging
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pretrain.commands.compare import CompareSettings
from pretrain.commands.compare.intervals import Measured, interval
from pretrain.commands.compare.kept import Kept
from pretrain.commands.compare.show import draw, table
from pretrain.data.cache import cache_folder
from pretrain.errors import DivergedError, UserError
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device
from pretrain.store.digests import digest
from pretrain.store.files import write_json
from pretrain.store.locate import agree_on_source
from pretrain.tasks.fine_tuner import FineTuner
from pretrain.tasks.kinds.table import open_task
from pretrain.tasks.metrics import Metric
from pretrain.tasks.results import check_new, new_file, rounded, write_rows
from pretrain.tasks.start import Start
from pretrain.tasks.task import Task
from pretrain.tasks.tuning import tune
from pretrain.units import counted

log = logging.getLogger(__name__)

VERSION = 1  # of the result
_FEWEST_GROUPS = 10  # of test examples, for a verdict


@dataclass(frozen=True)
class _Contender:
    entry: dict[str, Any]  # what the result says of it, apart from its difference from the first
    measured: Measured
    predictions: list[NDArray[Any]]  # each seed's, of the test examples


def compare_models(settings: CompareSettings, group: Group) -> dict[str, Any]:
    """Collective."""
    sources = [agree_on_source(name, settings.step, group).describe() for name in settings.models]
    group.stall_timeout = settings.stall_timeout
    device = take_device(settings.device, group, share=settings.share_gpus)
    cache, folder = cache_folder(settings.cache_dir, group), settings.output_dir and settings.output_dir.expanduser()
    if predictions := settings.predictions:
        group.on_root(lambda: check_new(predictions, "--predictions", folder))
    task = open_task(settings, group)
    metric, doubt = task.metric(settings.metric), _doubt(task, settings)
    # All are read first, so that a bad one does not wait for the others' fine-tunes.
    starts = [Start(source["model"], settings, group, task.head.embeds_texts) for source in sources]
    stores = [place / "finetunes" for place in (folder, cache) if place]
    group.on_root(lambda: _make(stores[0]))
    if doubt:
        log.warning("%s, so every verdict will be unclear", doubt)

    kept, contenders = Kept(stores), []
    for source, start in zip(sources, starts, strict=True):
        log.info("Model    %s", start.location)
        contenders.append(_contend(source, FineTuner(task, start, settings, device, group), kept))
    first, *others = contenders
    models = [first.entry, *(each.entry | _against(each.measured, first.measured, metric, doubt) for each in others)]
    result = {"version": VERSION, "task": task.name, "metric": metric.name, "models": models}
    result["seeds"] = list(settings.all_seeds)
    result |= {f"{name}_examples": len(each) for name, each in task.splits.items()}

    log.info("\n%s\n", table(result, settings.models))
    if settings.epochs and not doubt and any(model.get("verdict") == "unclear" for model in models):
        log.info("More --seeds narrow the intervals, and the finished fine-tunes are used again")
    if kept.reused:
        log.info("%s had been done before", counted(kept.reused, "fine-tune"))
    plot = group.on_root(lambda: _write(result, settings.models, folder or cache / "comparisons" / digest(result)[:16]))
    log.info("The plot is in %s", plot)
    if predictions:
        group.on_root(lambda: write_rows(predictions, _answers(task, contenders, settings)))
    return result | {"plot": plot}


def _doubt(task: Task, settings: CompareSettings) -> str | None:
    if settings.epochs and settings.seeds == 1:
        return "one seed cannot show how much seeds differ"
    if task.splits["test"].shuffled_groups().max() + 1 < _FEWEST_GROUPS:
        return f"{settings.test} has fewer than {_FEWEST_GROUPS} independent examples"
    return None


def _contend(source: dict[str, Any], tuner: FineTuner, kept: Kept) -> _Contender:
    task, metric = tuner.task, tuner.metric
    tuned, tests = [], []
    for seed in tuner.settings.all_seeds:
        try:
            tuned.append(tune(tuner, seed, kept.fit))
        except DivergedError as error:
            raise DivergedError(f"{source['model']} with seed {seed}: {error}") from None
        tests.append(tuner.test(tuned[-1].fit, seed))

    # Only a correlation can be undefined, when all answers are the same. It then counts as 0.
    measured = Measured.of(tests, lambda each: metric.compute(each) or 0.0, task.splits["test"].shuffled_groups())
    (low, high), (least, most) = interval(measured), metric.bounds
    figures = {
        "mean": measured.mean,
        "interval": [max(low, least), min(high, most)],
        "scores": measured.scores.tolist(),
        "means": {each.name: statistics.fmean(each.compute(test) or 0.0 for test in tests) for each in task.metrics},
    }
    rates = {"learning_rates": [each.rate for each in tuned], "tuning": [each.tuning() for each in tuned]}
    return _Contender(source | rounded(figures) | rates, measured, [each.fit.predictions["test"] for each in tuned])


def _against(model: Measured, first: Measured, metric: Metric, doubt: str | None) -> dict[str, Any]:
    difference, bounds = rounded(model.mean - first.mean), rounded(interval(model, first))
    merits = [metric.merit(bound) for bound in bounds]
    verdict = "unclear" if doubt else "better" if min(merits) > 0 else "worse" if max(merits) < 0 else "unclear"
    return {"difference": difference, "difference_interval": bounds, "verdict": verdict}


def _answers(task: Task, contenders: list[_Contender], settings: CompareSettings) -> Iterator[dict[str, Any]]:
    for name, contender in zip(settings.models, contenders, strict=True):
        for seed, predictions in zip(settings.all_seeds, contender.predictions, strict=True):
            yield from ({"model": name, "seed": seed} | row for row in task.answers(task.splits["test"], predictions))


def _make(store: Path) -> None:
    """A folder that cannot be written must fail before the fine-tunes, and not after them."""
    try:
        store.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=store).close()
    except OSError as error:
        raise UserError(f"cannot write in {store}: {error.strerror}; choose another --output-dir") from None


def _write(result: dict[str, Any], names: Sequence[str], folder: Path) -> str:
    """Returns the plot's path. A folder that holds another comparison gets comparison-2.json, and so on."""
    for number in itertools.count(1):
        record = folder / f"comparison{f'-{number}' * (number > 1)}.json"
        plot = record.with_suffix(".png")
        if not (record.exists() or plot.exists()):
            folder.mkdir(parents=True, exist_ok=True)
            write_json(record, result)
        elif not (record.is_file() and record.read_bytes().split() == json.dumps(result, indent=2).encode().split()):
            continue
        if not plot.exists():
            with new_file(plot) as scratch:
                draw(result, names, scratch)
        break
    return str(plot)
