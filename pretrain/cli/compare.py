"""The `compare` command."""

import json

from pretrain.cli.flags import parse
from pretrain.config.commands import CompareSettings
from pretrain.parallel import Group


def main(argv: list[str], group: Group) -> int:
    settings = parse(CompareSettings, argv, prog="compare", positional="models")
    from pretrain.store.locate import agree_on_source
    from pretrain.tasks.compare.compare import compare

    sources = [agree_on_source(name, settings.step, group).describe() for name in settings.models]
    result = compare(sources, settings, group)
    group.on_root(lambda: print(json.dumps(result), flush=True))
    return 0
