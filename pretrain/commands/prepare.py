"""The `prepare` command."""

import logging
import shlex
from pathlib import Path
from typing import Any

from pretrain.cli.call import Result, call, from_keywords
from pretrain.cli.flags import Usage, parse
from pretrain.cli.process import show
from pretrain.config.data import CorpusSettings
from pretrain.parallel import Group

log = logging.getLogger(__name__)

USAGE = Usage(
    "prepare",
    common="data output_dir text_column document_break encoding keep_whitespace deduplicate tokenizer tokenizer_type "
    "vocab_size cased",
)


class PrepareSettings(CorpusSettings):
    """Tokenize a corpus once, for any number of runs at any sequence length."""

    output_dir: Path
    """The folder to write, which training then takes as --data."""


class PrepareResult(Result):
    output_dir: Path
    files: int
    documents: int
    tokens: int
    vocab_size: int
    duplicates: int
    empty_rows: int


def prepare(**settings: Any) -> PrepareResult:
    """Tokenize `data` into `output_dir`, which `train` then takes as its `data`. See `pretrain prepare --help`."""
    from pretrain.data.corpus.storage import Corpus

    given = from_keywords(PrepareSettings, settings)
    folder = given.output_dir.expanduser().absolute()
    with call() as group:
        log.info("%s", _run(given, folder, group))
        facts = group.on_root(lambda: Corpus(folder).manifest)
    return PrepareResult(
        output_dir=folder, **{name: facts[name] for name in PrepareResult.model_fields if name in facts}
    )


def main(argv: list[str], group: Group) -> int:
    settings = parse(PrepareSettings, argv, USAGE)
    folder = settings.output_dir.expanduser()
    summary = _run(settings, folder, group)
    group.on_root(lambda: show(f"{summary}\n\nTrain on it with --data {shlex.quote(str(folder))}"))
    return 0


def _run(settings: PrepareSettings, folder: Path, group: Group) -> str:
    from pretrain.data.corpus.prepare import prepare
    from pretrain.data.summary import describe

    prepare(settings, folder, group)
    return group.on_root(lambda: describe(folder))
