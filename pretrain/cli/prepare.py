"""The `prepare` command."""

import shlex

from pretrain.cli.flags import parse
from pretrain.cli.process import show
from pretrain.config.commands import PrepareSettings
from pretrain.data.corpus.prepare import prepare
from pretrain.data.summary import describe
from pretrain.parallel import Group


def main(argv: list[str], group: Group) -> int:
    settings = parse(PrepareSettings, argv, prog="prepare")
    folder = settings.output_dir.expanduser()
    prepare(settings, folder, group)
    group.on_root(lambda: show(f"{describe(folder)}\n\nTrain on it with --data {shlex.quote(str(folder))}"))
    return 0
