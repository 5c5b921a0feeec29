"""The `train` command, which is also the default."""

from pretrain.cli.flags import parse
from pretrain.config.settings import Settings
from pretrain.parallel import Group


def main(argv: list[str], group: Group) -> int:
    settings = parse(Settings, argv)
    from pretrain.run.train import train

    return train(settings, group)
