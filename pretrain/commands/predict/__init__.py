"""The `predict` command: a trained model's answers for any amount of text."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from pretrain.cli.call import Model, Result, call, from_keywords
from pretrain.cli.flags import Usage, parse
from pretrain.cli.process import show_json
from pretrain.config.data import DataFormat
from pretrain.config.saved_model import OneModelSettings, ReadingSettings, as_in_training
from pretrain.parallel import Group

USAGE = Usage("predict", positional="model", common="data predictions text_column prompt_name")


class PredictSettings(ReadingSettings, OneModelSettings):
    """Label, score, tag, answer or embed each row of some files, as the model's head decides."""

    data: tuple[Path, ...] = Field(min_length=1)
    """Tables, SQuAD's JSON, text files with one text a line, or folders with one text a file."""
    predictions: Path
    """The new file for the rows and their answers: JSON Lines, or a table if it ends in .csv or .tsv."""
    text_column: tuple[str, ...] = Field(default=(), max_length=2)
    """The column of the text or the words, or two: of a pair, or a question and its context. Default: by name."""
    no_header: bool = as_in_training("no_header")
    data_format: DataFormat | None = as_in_training("data_format")
    max_seq_length: Annotated[int, Field(ge=8, le=65_536)] | None = None
    """The tokens that the model reads at once. Default: the model's own."""
    windows: bool | None = None
    """Read a longer text in windows and combine their answers, or else cut it. A tagger's texts and a question's
    context are never cut, and other pairs always are. Default: windows, but an embedder cuts, as its library does."""
    prompt_name: Literal["query", "document"] | None = None
    """Which of an embedder's prompts is put before each text. Default: the model's default one, if it has one."""
    allow_no_answer: bool | None = None
    """Whether a question may get the empty answer. Default: if finetune trained the model on such questions."""
    precision: Literal["fp16", "bf16", "int16", "fp32"] | None = None
    """Of the matrix products. Default: fp16 on GPUs, int16 on CPUs where it is faster, and else fp32."""
    micro_batch_size: PositiveInt | None = None
    """The most sequences in a micro-batch. Default: by their tokens."""


class PredictResult(Result):
    model: str
    step: int | None = None
    predictions: Path
    columns: list[str]
    """Those that each row has gained."""
    rows: int
    empty: int
    """Rows without a text, whose new columns are empty."""
    truncated: int
    rows_per_second: float


def predict(model: Model, **settings: Any) -> PredictResult:
    """Write the rows of `data` with a model's answers to `predictions`. See `pretrain predict --help`."""
    given = from_keywords(PredictSettings, settings | {"model": model})
    with call() as group:
        return PredictResult(**_run(given, group))


def main(argv: list[str], group: Group) -> int:
    show_json(_run(parse(PredictSettings, argv, USAGE), group), group)
    return 0


def _run(settings: PredictSettings, group: Group) -> dict[str, Any]:
    from pretrain.commands.predict.job import predict_rows

    return predict_rows(settings, group)
