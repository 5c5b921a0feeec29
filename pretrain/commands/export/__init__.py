"""The `export` command: a model for other tools, with its card, verified in them."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import PositiveInt, model_validator

from pretrain.cli.call import Model, Result, Row, call, from_keywords
from pretrain.cli.flags import Usage, parse
from pretrain.cli.process import show
from pretrain.config.data import Encoding
from pretrain.config.saved_model import OneModelSettings, as_in_training
from pretrain.config.settings import flag
from pretrain.parallel import Group
from pretrain.tasks.settings import ColumnSettings

USAGE = Usage("export", positional="model", common="output_dir format int8 test head step average_last")


class ExportSettings(ColumnSettings, OneModelSettings):
    """Write a model for other tools, and check it in them."""

    output_dir: Path
    """The folder to write, which must be new or empty."""
    format: Literal["hf", "onnx"] = "hf"
    """A transformers folder, or an ONNX file for any batch size and length."""
    head: bool = True
    """Give the ONNX file the model's head, and so its outputs beside `last_hidden_state`."""
    int8: bool = False
    """Round the ONNX file's weights to 8 bits, for a quarter of the size and more speed on a CPU."""
    test: Path | None = None
    """Labelled examples that score the model before and after. If --int8 costs more than a point, it is refused."""
    average_last: PositiveInt | None = None
    """Average the weights of this many of a run's checkpoints: the one that MODEL means, and those before it."""
    encoding: Encoding = as_in_training("encoding")

    @model_validator(mode="after")
    def _reads_a_test(self) -> Self:
        if not self.test and (idle := sorted(self.model_fields_set & {*ColumnSettings.model_fields, "encoding"})):
            raise ValueError(f"{flag(idle[0])} says how to read --test, which is not given")
        return self


class ExportResult(Result):
    model: str
    step: int | None = None
    output_dir: Path
    format: Literal["hf", "onnx"]
    summary: str
    """What was written, and how it was checked."""
    metric: str | None = None
    before: Row | None = None
    """With `test`, the model's `scores` and `examples_per_second`. `after` has the export's."""
    after: Row | None = None


def export(model: Model, **settings: Any) -> ExportResult:
    """Write a model to `output_dir` for other tools, and check it in them. See `pretrain export --help`."""
    given = from_keywords(ExportSettings, settings | {"model": model})
    with call() as group:
        return _run(given, group)


def main(argv: list[str], group: Group) -> int:
    result = _run(parse(ExportSettings, argv, USAGE), group)
    group.on_root(lambda: show(result.summary))
    return 0


def _run(settings: ExportSettings, group: Group) -> ExportResult:
    from pretrain.commands.export.writing import write_export
    from pretrain.parallel.devices import take_device
    from pretrain.store.locate import agree_on_source

    source = agree_on_source(settings.model, settings.step, group)
    take_device("cpu", group)
    written = group.on_root(lambda: write_export(source, settings))
    folder = settings.output_dir.expanduser().absolute()
    return ExportResult(**source.describe(), output_dir=folder, format=settings.format, **written)
