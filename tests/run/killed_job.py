"""A job that is killed outright between two changes to the disk."""

import itertools
import multiprocessing
import os
import signal
import sys

from tests.helpers import cli

_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate"}


def run_until_killed(flags, changes):
    """Whether it was killed, which it is before its change of that number. It is forked, as a start takes seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "pretrain.commands.train", "pretrain.run.train"])
    job = context.Process(target=_job, args=(flags, changes, dict(os.environ)))
    job.start()
    job.join()
    assert job.exitcode in (0, -signal.SIGKILL)
    return job.exitcode != 0


def _job(flags, changes, environment):
    count = itertools.count(1)

    def audit(event, arguments):
        is_change = event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and next(count) == changes:
            os.kill(os.getpid(), signal.SIGKILL)

    os.environ.update(environment)
    sys.addaudithook(audit)
    sys.exit(cli(*flags))
