"""The `check` command: a rehearsal with the run's own code, which leaves no files but those in the cache."""

from pretrain.cli.flags import Usage, given_flags
from pretrain.commands import train
from pretrain.config.request import Request
from pretrain.config.settings import Settings
from pretrain.parallel import Group

USAGE = Usage(
    "check",
    common=train.USAGE.common,
    about="Rehearse a run before queueing it. Give the run's own flags, under its own launcher.",
)


def main(argv: list[str], group: Group) -> int:
    request = Request.of(*given_flags(Settings, argv, USAGE))
    from pretrain.commands.check.rehearsal import check

    return check(request, group)
