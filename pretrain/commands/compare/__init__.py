"""The `compare` command: several models on one task, with intervals over seeds and test examples."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, Self, overload

from pydantic import Field, model_validator

from pretrain.cli.call import Model, Result, Row, call, from_keywords
from pretrain.cli.flags import Usage, parse
from pretrain.cli.process import show_json
from pretrain.config.settings import flag
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.tasks.settings import TaskSettings

USAGE = Usage(
    "compare",
    positional="models",
    common="train dev test glue task text_column label_column metric epochs learning_rate seeds output_dir",
)
_OF_ONE_TASK = (
    *("train", "dev", "test", "task", "metric", "predictions"),
    *("text_column", "label_column", "verdict_column", "no_header", "tag_names"),
)


class CompareSettings(TaskSettings):
    """Fine-tune several models with several seeds, and say which are better than the first, with 95% intervals."""

    models: tuple[str, ...] = Field(max_length=100)
    """Runs' folders, checkpoints, transformers folders or hub names. The first is the baseline."""
    glue: Path | None = None
    """In place of --train and --test, a folder with a folder for each GLUE task to run. One model is then enough."""
    seeds: int = Field(default=3, ge=1, le=1000)
    """Fine-tune each model this many times, with the seeds from --seed on."""
    output_dir: Path | None = None
    """The folder for the result, its plot and the finished fine-tunes' answers. Default: the cache."""

    @property
    def tunes(self) -> bool:
        return bool(self.epochs and not self.learning_rate)

    @property
    def dev_chooses(self) -> bool:
        """Every seed counts, so none is chosen."""
        return self.tunes

    def _check_files(self) -> None:
        if not self.glue:
            super()._check_files()
        elif given := [name for name in _OF_ONE_TASK if getattr(self, name)]:
            raise ValueError(f"{flag(given[0])} is for one task, and --glue sets up each of its own")
        elif not self.epochs:
            raise ValueError("--glue needs --epochs above 0: its tasks have new heads, which must be trained")

    @model_validator(mode="after")
    def _has_a_rival(self) -> Self:
        if not self.models:
            raise ValueError("compare needs a model")
        if len(self.models) < 2 and not self.glue:
            raise ValueError("compare needs at least two models; for one, use finetune --seeds N")
        return self


class ComparedModel(Result):
    """The first model has no difference and no verdict."""

    model: str
    step: int | None = None
    in_corpus: float | None = None
    """The share of the test's passages that the model was pretrained on, if it is a run whose corpus is at hand."""
    ranked_by: str | None = None
    mean: float
    interval: tuple[float, float]
    difference: float | None = None
    difference_interval: tuple[float, float] | None = None
    verdict: Literal["better", "worse", "unclear"] | None = None
    scores: list[float]
    """Each seed's, as are the learning rates and what was tried for them."""
    learning_rates: list[float | None]
    tuning: list[list[Row]]
    means: dict[str, float]
    """Of all the task's scores."""
    whole_test: dict[str, float] | None = None
    """The same with the `test_seen` examples too, where there are any."""


class CompareResult(Result):
    version: int
    task: str
    metric: str
    models: list[ComparedModel]
    seeds: list[int]
    train_examples: int | None = None
    dev_examples: int | None = None
    dev_seen: int | None = None
    test_examples: int
    test_seen: int
    """Those that are copies of training examples. The scores leave them out, unless there are no others."""
    test_passages: int | None = None
    positive_class: str | None = None
    plot: Path


class GlueModel(Result):
    model: str
    scores: dict[str, dict[str, float]]
    """Each task's own metrics, as means over the seeds."""
    average: float


class GlueResult(Result):
    version: int
    models: list[GlueModel]
    tasks: dict[str, CompareResult]


@overload
def compare(*models: Model | Sequence[Model], glue: str | os.PathLike[str], **settings: Any) -> GlueResult: ...
@overload
def compare(*models: Model | Sequence[Model], **settings: Any) -> CompareResult: ...
def compare(*models: Model | Sequence[Model], **settings: Any) -> CompareResult | GlueResult:
    """Fine-tune each model with several seeds, and judge it against the first. See `pretrain compare --help`.

    The models are given one by one, as one list, or as `models=[...]`.
    """
    if models and "models" in settings:
        raise UserError("give the models by position or as models=, not both")
    given = from_keywords(CompareSettings, {"models": models[0] if len(models) == 1 else models} | settings)
    with call() as group:
        return (GlueResult if given.glue else CompareResult)(**_run(given, group))


def main(argv: list[str], group: Group) -> int:
    show_json(_run(parse(CompareSettings, argv, USAGE), group), group)
    return 0


def _run(settings: CompareSettings, group: Group) -> dict[str, Any]:
    """Collective. Jobs can share the cache, but --output-dir is for one at a time."""
    from pretrain.commands.compare.comparison import compare_on, find_models
    from pretrain.commands.compare.glue import compare_on_glue
    from pretrain.store.lock import locked
    from pretrain.tasks.kinds.table import open_task
    from pretrain.tasks.results import check_new

    folder = settings.output_dir and settings.output_dir.expanduser()
    with locked(folder, group) if folder else nullcontext():
        if settings.glue:
            return compare_on_glue(settings.glue, settings, group)
        saved = find_models(settings, group)
        if predictions := settings.predictions:
            group.on_root(lambda: check_new(predictions, "--predictions", folder))
        return compare_on(open_task(settings, group), saved, settings, group)
