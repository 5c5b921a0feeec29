"""The `finetune` command."""

import json

from pretrain.cli.flags import parse
from pretrain.config.commands import FinetuneSettings
from pretrain.parallel import Group


def main(argv: list[str], group: Group) -> int:
    settings = parse(FinetuneSettings, argv, prog="finetune", positional="model")
    from pretrain.store.locate import agree_on_source
    from pretrain.tasks.finetune import finetune

    source = agree_on_source(settings.model, settings.step, group)
    result = source.describe() | finetune(source.location, settings, group)
    group.on_root(lambda: print(json.dumps(result), flush=True))
    return 0
