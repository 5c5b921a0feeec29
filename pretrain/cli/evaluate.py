"""The `evaluate` command."""

import json

from pretrain.cli.flags import parse
from pretrain.config.commands import EvaluateSettings
from pretrain.parallel import Group


def main(argv: list[str], group: Group) -> int:
    settings = parse(EvaluateSettings, argv, prog="evaluate", positional="model")
    from pretrain.commands.evaluate import evaluate
    from pretrain.store.locate import agree_on_source

    result = evaluate(agree_on_source(settings.model, settings.step, group), settings, group)
    group.on_root(lambda: print(json.dumps(result), flush=True))
    return 0
