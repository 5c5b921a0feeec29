"""GLUE (Wang et al. 2018): a comparison for each of its tasks that a folder has, and the usual table of them all."""

import logging
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.cli.saving import save_all
from pretrain.commands.compare import CompareSettings
from pretrain.commands.compare.comparison import VERSION, compare_on, find_models, free_name
from pretrain.commands.compare.show import aligned
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.store.files import write_json
from pretrain.tasks.kinds.table import open_task
from pretrain.tasks.results import rounded

log = logging.getLogger(__name__)

# In the order of the leaderboard. The first metric chooses the rate, and gives the verdict.
_METRICS = {
    "CoLA": ("matthews",),
    "SST-2": ("accuracy",),
    "MRPC": ("f1", "accuracy"),
    "STS-B": ("pearson", "spearman"),
    "QQP": ("f1", "accuracy"),
    "MNLI": ("accuracy",),
    "QNLI": ("accuracy",),
    "RTE": ("accuracy",),
    "WNLI": ("accuracy",),
}
# The names of GLUE's own download, and of the hub's files. The test splits hide their labels.
_SPLITS = {"training": "train", "development": "(dev|validation)(_matched)?"}
_TABLE = r"(-\d+-of-\d+)?\.(tsv|csv|jsonl|json|parquet|arrow)(\.\w+)?"
_MARKS = {"better": " +", "worse": " -"}


class _Files(NamedTuple):
    train: str
    test: str


def compare_on_glue(folder: Path, settings: CompareSettings, group: Group) -> dict[str, Any]:
    """Collective. Every task is read before the first is trained, so that a bad file costs no time."""
    saved, files = find_models(settings, group), group.on_root(lambda: _find_tasks(folder.expanduser()))
    own = {name: _settings_of(name, _Files(*each), settings) for name, each in files.items()}
    tasks = {name: open_task(each, group) for name, each in own.items()}
    for name, task in tasks.items():
        if not set(_METRICS[name]) <= {metric.name for metric in task.metrics}:
            raise UserError(f"{own[name].train} is not GLUE's {name}: its task is {task.summary}")
    results = {}
    for name, task in tasks.items():
        log.info("GLUE     %s", name)
        results[name] = compare_on(task, saved, own[name], group)

    models = [_summary(number, results) for number in range(len(saved))]
    result = {"version": VERSION, "models": models, "tasks": results}
    log.info("\n%s\n", _table(result, settings.models))
    if output := settings.output_dir:
        save_all(result, group, lambda: write_json(free_name(result, output.expanduser(), "glue"), result))
    return result


def _find_tasks(folder: Path) -> dict[str, _Files]:
    def key(name: str) -> str:
        return re.sub(r"[\W_]", "", name.casefold())

    if not folder.is_dir():
        raise UserError(f"--glue {folder}: no such folder")
    found = {}
    for name in _METRICS:
        own = [path for path in (folder.resolve(), *sorted(folder.iterdir())) if key(path.name) == key(name)]
        if len(own := [path for path in own if path.is_dir()]) > 1:
            raise UserError(f"--glue {folder} has {name} twice, in {own[0]} and {own[1]}: move one away")
        if own:
            found[name] = _Files(*(_split_in(own[0], split) for split in _SPLITS))
    if not found:
        raise UserError(f"--glue {folder} has no folder with the name of a task: {', '.join(_METRICS)}")
    return found


def _split_in(folder: Path, split: str) -> str:
    names = sorted(path.name for path in folder.iterdir() if re.fullmatch(_SPLITS[split] + _TABLE, path.name.lower()))
    if len(names) > 1:
        raise UserError(f"{folder} must have one file of {split} examples, but has {names[0]} and {names[1]}")
    if not names:
        raise UserError(f"{folder} has no {split} examples, such as {'train' if split == 'training' else 'dev'}.tsv")
    return str(folder / names[0])


def _settings_of(name: str, files: _Files, settings: CompareSettings) -> CompareSettings:
    own = {"train": Path(files.train), "test": Path(files.test), "metric": _METRICS[name][0]}
    own |= {
        "task": "score" if name == "STS-B" else "classes",
        "output_dir": settings.output_dir and settings.output_dir / name,
    }
    return settings.model_copy(update=own)


def _summary(number: int, results: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """As in published tables, all development examples count, and a task's two metrics count as their mean."""
    entries = {name: result["models"][number] for name, result in results.items()}
    scores = {
        name: {metric: entry.get("whole_test", entry["means"])[metric] for metric in _METRICS[name]}
        for name, entry in entries.items()
    }
    average = statistics.fmean(statistics.fmean(own.values()) for own in scores.values())
    return {"model": next(iter(entries.values()))["model"], "scores": scores, "average": rounded(average)}


def _table(result: dict[str, Any], names: tuple[str, ...]) -> str:
    tasks = result["tasks"]
    rows = [["model", *tasks, "average"], ["", *("/".join(_METRICS[task]) for task in tasks), ""]]
    for number, (name, model) in enumerate(zip(names, result["models"], strict=True)):
        cells = (
            "/".join(f"{100 * score:.1f}" for score in model["scores"][task].values())
            + _MARKS.get(tasks[task]["models"][number].get("verdict"), "")
            for task in tasks
        )
        rows.append([name, *cells, f"{100 * model['average']:.1f}"])
    notes = ["These are means over the seeds, on the development splits."]
    if missing := [task for task in _METRICS if task not in tasks]:
        notes.append(f"The average lacks {', '.join(missing)}, so it is not comparable with one over all nine tasks.")
    if len(names) > 1:
        notes.append("+ and - mark the verdicts better and worse, against the first model.")
    return "\n".join([*aligned(rows), *notes])
