"""The tasks, and the choice among them."""

import logging
from collections.abc import Callable
from pathlib import Path

from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.tasks.kinds.classes import ClassesOrScore
from pretrain.tasks.kinds.labels import Labels
from pretrain.tasks.kinds.search import Search
from pretrain.tasks.kinds.tags import Tags
from pretrain.tasks.read.beir import is_beir
from pretrain.tasks.read.columns import number
from pretrain.tasks.read.label_sets import has_label_lists
from pretrain.tasks.read.other_formats import refuse_other_formats
from pretrain.tasks.read.queries import has_queries, is_squad
from pretrain.tasks.read.tagged_sentences import looks_tagged
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.splits import separate
from pretrain.tasks.task import Task

log = logging.getLogger(__name__)

TASKS: dict[str, Callable[[TaskSettings], Task]] = {
    "classes": ClassesOrScore,
    "score": ClassesOrScore,
    "labels": Labels,
    "tags": Tags,
    "search": Search,
}
_DETECTORS = (("search", is_beir), ("tags", looks_tagged), ("labels", has_label_lists), ("search", has_queries))


def open_task(settings: TaskSettings, group: Group) -> Task:
    """Collective. Every rank reads the files."""
    task = group.build(lambda: _read(settings))
    log.info("Task     %s", task.summary)
    task.splits = separate(task, settings)
    return task


def _read(settings: TaskSettings) -> Task:
    task = TASKS[_name(settings)](settings)
    if not settings.task:
        first = next(iter(settings.files.values()))
        log.info("Guessed  --task %s, from %s%s", task.name, first, _other_reading(task, first, settings))
    return task


def _other_reading(task: Task, first: Path, settings: TaskSettings) -> str:
    if task.name == "search" and is_squad(first, settings):
        return (
            ": the model finds each question's paragraph. The other use of SQuAD's format, "
            "to find the answer within the paragraph, is not supported"
        )
    if task.name == "score":
        return "; if its numbers name classes, pass --task classes"
    if task.name == "classes" and len(task.head.labels) > 2 and None not in map(number, task.head.labels):
        return "; if its numbers are quantities, pass --task score"
    return ""


def _name(settings: TaskSettings) -> str:
    files = list(settings.files.values())
    collections = [path for path in files if is_beir(path, settings)]
    for path in files:
        if path not in collections:
            refuse_other_formats(path, settings)
    name: str = settings.task or next((name for name, fits in _DETECTORS if fits(files[0], settings)), "classes")
    if collections and name != "search":
        raise UserError(f"{collections[0]} holds the ids of queries and passages, which only --task search reads")
    if not settings.epochs and name != "search":
        raise UserError("--epochs 0 is for --task search: the other tasks have a new head, which must be trained")
    if not settings.epochs and (idle := settings.training_flags):
        raise UserError(f"--epochs 0 trains nothing, so leave out what has no effect: {', '.join(idle)}")
    if settings.tag_names and name != "tags":
        raise UserError("--tag-names is for --task tags")
    return name
