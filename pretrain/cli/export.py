"""The `export` command."""

from pretrain.cli.flags import parse
from pretrain.cli.process import show
from pretrain.config.commands import ExportSettings
from pretrain.parallel import Group


def main(argv: list[str], group: Group) -> int:
    settings = parse(ExportSettings, argv, prog="export", positional="model")
    from pretrain.commands.export.export import export
    from pretrain.store.locate import find_source

    group.on_root(lambda: show(export(find_source(settings.model, settings.step), settings)))
    return 0
