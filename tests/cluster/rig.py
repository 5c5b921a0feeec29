"""`python -m pretrain`, with faults at chosen moments: python rig.py FOLDER [-m pretrain] FLAG...

FOLDER/faults.json lists [moment, rank, action]. Each strikes once, and leaves a file named after its moment.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

from pretrain.cli import main
from pretrain.objectives.mlm import MaskedLM
from pretrain.parallel import connect
from pretrain.parallel.backends import torch_distributed
from pretrain.run import job, train
from pretrain.run.supervision import signals

folder = Path(sys.argv[1])
faults = json.loads((folder / "faults.json").read_text())
now = {}


def strike(moment):
    for when, rank, action in faults:
        if when != moment or rank != connect().rank or (folder / moment).exists():
            continue
        (folder / "pid").write_text(str(os.getpid()))
        (folder / "pid").rename(folder / moment)
        if action.startswith("wait"):  # for a signal from outside, or for the test's word
            while not (folder / f"{moment} over").exists() and not getattr(now.get("signals"), "received", 0):
                time.sleep(0.02)
            time.sleep(3 * (action == "wait, then dawdle"))  # as a large model's save would
        elif action == "block":  # inside a library, where Python's signal handlers cannot run
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            time.sleep(600)
        elif action == "out of memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        elif action == "raise":
            raise ZeroDivisionError("a bug on one rank")
        elif action == "drift":
            now["job"].trainer.buffers.values[7] += 1e-3
        else:
            os.kill(os.getpid(), signal.Signals[action])


def before(owner, name, hook):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: (hook(*arguments), original(*arguments, **options))[1])


def on_step(running, *_):
    now["job"] = running
    strike(f"step {running.trainer.steps + 1}")


before(train, "build_job", lambda *_: strike("start-up"))
before(torch_distributed.TorchTransport, "all_reduce", lambda *_: strike("first sum"))
before(torch_distributed.TorchTransport, "broadcast", lambda *_: strike("first broadcast"))
before(torch.distributed, "destroy_process_group", lambda *_: strike("closing"))
before(job.Job, "weigh", on_step)
before(MaskedLM, "evaluation_sums", lambda *_: "job" in now and strike(f"evaluation {now['job'].trainer.steps}"))
before(signals.Signals, "__enter__", lambda entered: now.update(signals=entered))
sys.exit(main(sys.argv[4:] if sys.argv[2] == "-m" else sys.argv[2:]))
