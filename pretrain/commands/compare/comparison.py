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

from pretrain.cli.saving import save_all
from pretrain.commands.compare import CompareSettings
from pretrain.commands.compare.intervals import Measured, interval
from pretrain.commands.compare.kept import Kept
from pretrain.commands.compare.show import draw, table
from pretrain.data.cache import cache_folder
from pretrain.errors import DivergedError, UserError
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device
from pretrain.plan.corpus_overlap import share_of_texts
from pretrain.store.digests import digest
from pretrain.store.files import new_file, write_json
from pretrain.store.locate import SavedModel, agree_on_source
from pretrain.tasks.fine_tuner import FineTuner
from pretrain.tasks.metrics import Metric
from pretrain.tasks.results import rounded
from pretrain.tasks.row_files import write_rows
from pretrain.tasks.splits import sizes
from pretrain.tasks.start import Start
from pretrain.tasks.task import Task
from pretrain.tasks.tuning import tune
from pretrain.units import counted

log = logging.getLogger(__name__)

VERSION = 1  # of the result
_FEWEST_GROUPS = 10  # of test examples, for a verdict
_DESCRIBED = ("positive_class", "test_passages")  # what the result needs of a task's description


@dataclass(frozen=True)
class _Contender:
    entry: dict[str, Any]  # what the result says of it, apart from its difference from the first
    measured: Measured
    predictions: list[NDArray[Any]]  # each seed's, of the test examples


def find_models(settings: CompareSettings, group: Group) -> list[SavedModel]:
    """Collective."""
    saved = [agree_on_source(name, settings.step, group) for name in settings.models]
    group.stall_timeout = settings.stall_timeout
    return saved


def compare_on(task: Task, saved: Sequence[SavedModel], settings: CompareSettings, group: Group) -> dict[str, Any]:
    """Collective."""
    device = take_device(settings.device, group, share=settings.share_gpus)
    cache, folder = cache_folder(settings.cache_dir, group), settings.output_dir and settings.output_dir.expanduser()
    metric, doubt = task.metric(settings.metric), _doubt(task, settings)
    # All are read, and tokenize the examples, first, so that a bad one does not wait for the others' fine-tunes.
    starts = [task.head.start(each.location, settings, group) for each in saved]
    group.on_root(lambda: _check_different(starts, settings.models))
    tuners = [FineTuner(task, start, settings, device, group) for start in starts]
    sources = [each.describe() | _in_corpus(each, task, group) for each in saved]
    stores = [place / "finetunes" for place in (folder, cache) if place]
    group.on_root(lambda: _make(stores[0]))
    if doubt and len(saved) > 1:
        log.warning("%s, so every verdict will be unclear", doubt)

    kept, contenders = Kept(stores), []
    for source, tuner in zip(sources, tuners, strict=True):
        log.info("Model    %s", tuner.start.location)
        contenders.append(_contend(source, tuner, kept))
    first, *others = contenders
    models = [first.entry, *(each.entry | _against(each.measured, first.measured, metric, doubt) for each in others)]
    result = {"version": VERSION, "task": task.name, "metric": metric.name, "models": models}
    result["seeds"] = list(settings.all_seeds)
    result |= sizes(task.splits) | {name: task.description[name] for name in _DESCRIBED if name in task.description}

    log.info("\n%s\n", table(result, settings.models))
    if settings.epochs and not doubt and any(model.get("verdict") == "unclear" for model in models):
        log.info("More --seeds narrow the intervals, and the finished fine-tunes are used again")
    if kept.reused:
        log.info("%s had been done before", counted(kept.reused, "fine-tune"))
    place = folder or cache / "comparisons" / digest(result)[:16]
    record = Path(group.on_root(lambda: str(free_name(result, place, "comparison"))))
    plot = record.with_suffix(".png")

    def save_result() -> None:
        place.mkdir(parents=True, exist_ok=True)
        write_json(record, result)
        if not plot.exists():
            with new_file(plot) as scratch:
                draw(result, settings.models, scratch)
        log.info("The plot is in %s", plot)

    def save_predictions() -> None:
        if settings.predictions:
            write_rows(settings.predictions, _answers(task, contenders, settings))

    save_all(result, group, save_result, save_predictions)
    return result | {"plot": str(plot)}


def _check_different(starts: Sequence[Start], names: Sequence[str]) -> None:
    for start, name in zip(starts[1:], names[1:], strict=True):
        if start.fingerprint == starts[0].fingerprint:
            raise UserError(f"{name} is the same model as the baseline {names[0]}, so there is nothing to compare")


def _in_corpus(model: SavedModel, task: Task, group: Group) -> dict[str, float]:
    """Collective. How much of the test's text the model was pretrained on, if that can be known."""
    texts = dict.fromkeys(text for own in task.questions(task.splits["test"]) for each in own for text in each)
    share = share_of_texts(model, list(texts), group)
    return {} if share is None else {"in_corpus": rounded(share)}


def _doubt(task: Task, settings: CompareSettings) -> str | None:
    if len(task.splits["test"].seen) == len(task.splits["test"]):
        return f"{settings.test or 'the test'} has no example that was not trained on"
    if settings.epochs and settings.seeds == 1:
        return "one seed cannot show how much seeds differ"
    if task.splits["test"].shuffled_groups().max() + 1 < _FEWEST_GROUPS:
        return f"{settings.test or 'the test'} has fewer than {_FEWEST_GROUPS} independent examples"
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

    measured = Measured.of(tests, metric, task.splits["test"].shuffled_groups())
    figures = {
        "mean": measured.found.mean,
        "interval": interval(measured),
        "scores": measured.found.scores.tolist(),
        "means": _means(task, [task.scores(test) for test in tests]),
    }
    if task.splits["test"].seen:
        figures["whole_test"] = _means(task, [tuner.whole_test(each.fit)["whole_test"] for each in tuned])
    rates = {"learning_rates": [each.rate for each in tuned], "tuning": [each.tuning() for each in tuned]}
    entry = source | task.describe_model(tuner.start) | rounded(figures) | rates
    return _Contender(entry, measured, [each.fit.predictions["test"] for each in tuned])


def _means(task: Task, scores: Sequence[dict[str, float | None]]) -> dict[str, float]:
    return {metric.name: statistics.fmean(each[metric.name] or 0.0 for each in scores) for metric in task.metrics}


def _against(model: Measured, first: Measured, metric: Metric, doubt: str | None) -> dict[str, Any]:
    difference, bounds = rounded(model.found.mean - first.found.mean), rounded(interval(model, first))
    merits = [metric.merit(bound) for bound in bounds]
    verdict = "unclear" if doubt else "better" if min(merits) > 0 else "worse" if max(merits) < 0 else "unclear"
    return {"difference": difference, "difference_interval": bounds, "verdict": verdict}


def _answers(task: Task, contenders: list[_Contender], settings: CompareSettings) -> Iterator[dict[str, Any]]:
    for name, contender in zip(settings.models, contenders, strict=True):
        for seed, predictions in zip(settings.all_seeds, contender.predictions, strict=True):
            yield from ({"model": name, "seed": seed} | row for row in task.test_rows(predictions))


def _make(store: Path) -> None:
    """A folder that cannot be written must fail before the fine-tunes, and not after them."""
    try:
        store.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=store).close()
    except OSError as error:
        raise UserError(f"cannot write in {store}: {error.strerror}; choose another --output-dir") from None


def free_name(result: dict[str, Any], folder: Path, stem: str) -> Path:
    """A folder that holds another result as STEM.json gets STEM-2.json, and so on."""
    text = json.dumps(result, indent=2).encode().split()
    return next(
        record
        for record in (folder / f"{stem}{f'-{number}' * (number > 1)}.json" for number in itertools.count(1))
        if not (record.exists() or record.with_suffix(".png").exists())
        or (record.is_file() and record.read_bytes().split() == text)
    )
