"""The default command: train, or resume."""

from pretrain.cli.flags import parse
from pretrain.config.settings import Settings
from pretrain.parallel import Group


def main(argv: list[str], group: Group) -> int:
    settings = parse(Settings, argv)
    from pretrain.run.train import train  # after the flags, so that a mistyped one does not wait for torch

    return train(settings, group)
