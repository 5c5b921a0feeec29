"""The `export` command."""

from pretrain.cli.flags import parse
from pretrain.config.commands import ExportSettings
from pretrain.parallel import Group


def main(argv: list[str], group: Group) -> int:
    settings = parse(ExportSettings, argv, prog="export", positional="model")
    from pretrain.run.export import export
    from pretrain.run.source import find_source

    group.on_root(lambda: print(export(find_source(settings.model, settings.step), settings), flush=True))
    return 0
