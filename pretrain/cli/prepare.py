"""The `prepare` command."""

import shlex
import sys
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
    group.on_root(lambda: _show(f"{describe(folder)}\n\nTrain on it with --data {shlex.quote(str(folder))}"))
    return 0


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a job's locale may lack the letters of the examples
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
