"""The `prepare` command."""

import shlex
from pathlib import Path

from pretrain.cli.flags import parse
from pretrain.config.data import CorpusSettings
from pretrain.data.prepare import prepare
from pretrain.data.report import describe
from pretrain.parallel import Group


class PrepareSettings(CorpusSettings):
    """Tokenize a corpus once, for any number of runs at any sequence length."""

    output_dir: Path
    """The folder to write, which training then takes as --data."""


def main(argv: list[str], group: Group) -> int:
    settings = parse(PrepareSettings, argv, prog="prepare")
    folder = settings.output_dir.expanduser()
    prepare(settings, folder, group)
    group.on_root(
        lambda: print(f"{describe(folder)}\n\nTrain on it with --data {shlex.quote(str(folder))}", flush=True)
    )
    return 0
