"""The tasks, and the choice among them."""

import logging
from collections.abc import Callable

from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.tasks.kinds.classes import ClassesOrScore
from pretrain.tasks.kinds.labels import Labels
from pretrain.tasks.kinds.search import Search
from pretrain.tasks.kinds.tags import Tags
from pretrain.tasks.read.label_sets import has_label_lists
from pretrain.tasks.read.queries import has_queries
from pretrain.tasks.read.tagged_sentences import looks_tagged
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.task import Task

log = logging.getLogger(__name__)

TASKS: dict[str, Callable[[TaskSettings], Task]] = {
    "classes": ClassesOrScore,
    "score": ClassesOrScore,
    "labels": Labels,
    "tags": Tags,
    "search": Search,
}
_DETECTORS = {"tags": looks_tagged, "labels": has_label_lists, "search": has_queries}  # tried in this order


def open_task(settings: TaskSettings, group: Group) -> Task:
    """Collective. Every rank reads the files."""
    task = group.build(lambda: TASKS[_name(settings)](settings))
    if settings.tunes and not settings.dev:
        if not task.splits["train"].shuffled_groups().any():
            raise UserError(f"{settings.train} is too small to hold a part out: give --dev or --learning-rate")
        task.splits = task.splits["train"].hold_out() | {"test": task.splits["test"]}
    uses = {"train": "to train on", "dev": "for --dev" if settings.dev else "held out as dev", "test": "to test"}
    log.info("Task     %s", task.summary)
    log.info(
        "Data     %s", ", ".join(f"{len(examples):,} examples {uses[name]}" for name, examples in task.splits.items())
    )
    return task


def _name(settings: TaskSettings) -> str:
    first = next(iter(settings.files.values()))
    name: str = settings.task or next((name for name, fits in _DETECTORS.items() if fits(first, settings)), "classes")
    if not settings.epochs and name != "search":
        raise UserError("--epochs 0 is for --task search: the other tasks have a new head, which must be trained")
    if not settings.epochs and (idle := settings.training_flags):
        raise UserError(f"--epochs 0 trains nothing, so leave out what has no effect: {', '.join(idle)}")
    if settings.tag_names and name != "tags":
        raise UserError("--tag-names is for --task tags")
    return name
