"""The `check` command."""

from pretrain.cli.flags import parse
from pretrain.config.settings import Settings
from pretrain.parallel import Group


class CheckSettings(Settings):
    """Rehearse a run before queueing it. Give the run's own flags, under its own launcher."""


def main(argv: list[str], group: Group) -> int:
    settings = parse(CheckSettings, argv, prog="check")
    from pretrain.commands.check.rehearsal import check

    return check(settings, group)
