"""The `distill` command: a copy of a trained model with fewer layers, which has learned to give the same answers."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from pretrain.cli.call import Model, Result, Row, call, from_keywords
from pretrain.cli.flags import Usage, parse
from pretrain.cli.process import show_json
from pretrain.config.data import DataFormat
from pretrain.config.saved_model import OneModelSettings, ReadingSettings, as_in_training
from pretrain.parallel import Group
from pretrain.tasks.settings import ColumnSettings

USAGE = Usage("distill", positional="model", common="data layers output_dir test text_column epochs")


class DistillSettings(ColumnSettings, ReadingSettings, OneModelSettings):
    """Make a classifier, tagger, embedder or reranker shallower, and print what it keeps as one JSON object."""

    data: tuple[Path, ...] = Field(min_length=1)
    """Text of the kind that the model will read, in any file that predict takes. Labels in it are not used."""
    layers: PositiveInt
    """How many layers the copy has."""
    output_dir: Path
    """Save the copy in this new or empty folder, for the same stock library as the model."""
    test: Path | None = None
    """Labelled examples that score both models."""
    data_format: DataFormat | None = as_in_training("data_format")
    epochs: Annotated[float, Field(gt=0, le=10_000)] | None = None
    """The length of training, in passes over the text. Default: 3, and up to 20 for a short one."""
    global_batch_size: Annotated[int, Field(gt=0, le=2**20)] | None = None
    """Texts in a step, over all ranks and micro-batches. Default: chosen by the amount of training."""
    micro_batch_size: PositiveInt | None = None
    """The most sequences in a micro-batch. Default: by their tokens."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. Default: by the model's width."""
    precision: Literal["fp16", "bf16", "fp32"] | None = None
    """Of the matrix products. Default: fp16 on GPUs; a CPU trains in bf16 or fp32, and answers as predict does."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the order of the texts, their crops and variants, and dropout."""


class DistillResult(Result):
    model: str
    step: int | None = None
    output_dir: Path
    task: str
    layers: list[int]
    """Those of the teacher that the student began with, counted from 0."""
    agreement: float | None
    """With the teacher, on texts that were held out."""
    agreement_by: str
    speedup: float
    """The student's speed on those texts, over the teacher's."""
    texts: int
    held_out: int
    steps: int
    learning_rate: float
    metric: str | None = None
    teacher: Row | None = None
    """With `test`, its `scores` and `examples_per_second`. `student` has the copy's."""
    student: Row | None = None
    kept: float | None = None
    """The student's `metric` over the teacher's."""


def distill(model: Model, **settings: Any) -> DistillResult:
    """Save a copy of a model with `layers` layers, trained on the text in `data`. See `pretrain distill --help`."""
    given = from_keywords(DistillSettings, settings | {"model": model})
    with call() as group:
        return DistillResult(**_run(given, group))


def main(argv: list[str], group: Group) -> int:
    show_json(_run(parse(DistillSettings, argv, USAGE), group), group)
    return 0


def _run(settings: DistillSettings, group: Group) -> dict[str, Any]:
    from pretrain.commands.distill.job import distill_model

    return distill_model(settings, group)
