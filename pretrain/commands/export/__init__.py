"""The `export` command: a model for other tools, with its card, verified in them."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from pretrain.cli.call import Model, Result, call, from_keywords
from pretrain.cli.flags import Usage, parse
from pretrain.cli.process import show
from pretrain.config.saved_model import OneModelSettings
from pretrain.parallel import Group

USAGE = Usage("export", positional="model", common="output_dir format head step average_last")


class ExportSettings(OneModelSettings):
    """Write a model for other tools, and check it in them."""

    output_dir: Path
    """The folder to write, which must be new or empty."""
    format: Literal["hf", "onnx"] = "hf"
    """A transformers folder, or an ONNX file for any batch size and length."""
    head: bool = True
    """Give the ONNX file the model's head, and so `logits` beside `last_hidden_state`."""
    average_last: PositiveInt | None = None
    """Average the weights of this many of a run's checkpoints: the one that MODEL means, and those before it."""


class ExportResult(Result):
    model: str
    step: int | None = None
    output_dir: Path
    format: Literal["hf", "onnx"]
    summary: str
    """What was written, and how it was checked."""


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
    from pretrain.store.locate import agree_on_source

    source = agree_on_source(settings.model, settings.step, group)
    summary = group.on_root(lambda: write_export(source, settings))
    folder = settings.output_dir.expanduser().absolute()
    return ExportResult(**source.describe(), output_dir=folder, format=settings.format, summary=summary)
