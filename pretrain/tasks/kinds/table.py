"""The tasks, and the choice among them."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.tasks.kinds.answers import Answers
from pretrain.tasks.kinds.classes import ClassesOrScore
from pretrain.tasks.kinds.labels import Labels
from pretrain.tasks.kinds.search import Search
from pretrain.tasks.kinds.tags import Tags
from pretrain.tasks.read.beir import is_beir
from pretrain.tasks.read.columns import number
from pretrain.tasks.read.label_sets import has_label_lists
from pretrain.tasks.read.queries import has_queries, is_squad
from pretrain.tasks.read.tagged_sentences import looks_tagged
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.splits import separate
from pretrain.tasks.task import Task

log = logging.getLogger(__name__)

# Each is made from the settings and, where a trained model is only scored, that model's labels.
TASKS: dict[str, Callable[[TaskSettings, Sequence[str]], Task]] = {
    "classes": ClassesOrScore,
    "score": ClassesOrScore,
    "labels": Labels,
    "tags": Tags,
    "answers": lambda settings, _: Answers(settings),
    "search": lambda settings, _: Search(settings),
}
_DETECTORS = (("search", is_beir), ("tags", looks_tagged), ("labels", has_label_lists), ("search", has_queries))


def open_task(settings: TaskSettings, group: Group) -> Task:
    """Collective. Every rank reads the files."""
    task = group.build(lambda: _read(settings))
    log.info("Task     %s", task.summary)
    task.splits = separate(task, settings)
    return task


def open_test(name: str, labels: Sequence[str], settings: TaskSettings) -> Task:
    """The test file alone, for a trained model of this task and these labels. One of scores may also rank passages."""
    path = settings.files["test"]
    if name == "score" and (is_beir(path, settings) or has_queries(path, settings)):
        name = "search"
    task = TASKS[name](settings.model_copy(update={"task": name}), labels)
    log.info("Task     %s", task.summary)
    return task


def _read(settings: TaskSettings) -> Task:
    task = TASKS[_name(settings)](settings, ())
    if not settings.task:
        first = settings.files[settings.first]
        log.info("Guessed  --task %s, from %s%s", task.name, first, _other_reading(task, first, settings))
    return task


def _other_reading(task: Task, first: Path, settings: TaskSettings) -> str:
    if task.name == "search" and is_squad(first, settings):
        return ": the model finds each question's paragraph; to find the answer within it, pass --task answers"
    if task.name == "labels" and all(len(own) <= 1 for each in task.splits.values() for own in each.targets):
        return "; if each text has one class, and those with none are not labelled yet, pass --task classes"
    if task.name == "score":
        return "; if its numbers name classes, pass --task classes"
    if task.name == "classes" and len(task.head.labels) > 2 and None not in map(number, task.head.labels):
        return "; if its numbers are quantities, pass --task score"
    return ""


def _name(settings: TaskSettings) -> str:
    files = list(settings.files.values())
    collections = [path for path in files if is_beir(path, settings)]
    name: str = settings.task or next((name for name, fits in _DETECTORS if fits(files[0], settings)), "classes")
    if collections and name != "search":
        raise UserError(f"{collections[0]} holds the ids of queries and passages, which only --task search reads")
    if not settings.epochs and name not in ("search", "answers"):
        raise UserError(
            "--epochs 0 is for --task search and answers: the other tasks have a new head, which must be trained"
        )
    if not settings.epochs and (idle := settings.training_flags):
        raise UserError(f"--epochs 0 trains nothing, so leave out what has no effect: {', '.join(idle)}")
    if settings.tag_names and name != "tags":
        raise UserError("--tag-names is for --task tags")
    return name
