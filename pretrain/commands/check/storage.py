"""The output folder, and a real checkpoint in a scratch folder on the same disk."""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from pretrain.errors import UserError
from pretrain.run.checkpoints import retention
from pretrain.run.checkpoints.writer import CheckpointWriter
from pretrain.run.job import Job
from pretrain.store.lock import BEAT_SECONDS
from pretrain.store.run_folder import RunFolder
from pretrain.units import size


class Saving(NamedTuple):
    bytes: int
    copy_seconds: float  # which training waits for
    write_seconds: float
    unseen_by: list[str]  # hosts that do not share the folder


def nearest_folder(folder: RunFolder) -> Path:
    """The folder or, while there is none, the one that it will be made in. Refuses one that a run could not take."""
    place = next(path for path in (folder.path, *folder.path.parents) if os.path.lexists(path))
    if not place.is_dir():
        raise UserError(f"--output-dir {folder.path} cannot be made: {place} is not a folder")
    try:
        tempfile.TemporaryFile(dir=place).close()
    except OSError as error:
        raise UserError(f"--output-dir {folder.path}: cannot write in {place} ({error.strerror})") from None
    with contextlib.suppress(FileNotFoundError):  # taking the lock would turn away a job that starts meanwhile
        beat = folder.lock.read_bytes()
        time.sleep(1.5 * BEAT_SECONDS)
        if folder.lock.read_bytes() != beat:
            raise UserError(f"another job is running in {folder.path}: wait for it, or choose another --output-dir")
    return place


def replaceable_checkpoints(folder: RunFolder) -> int:
    return sum(not each.record["observers"]["checkpoints"]["permanent"] for each in retention.readable(folder).values())


def require_space(place: Path, needed: float) -> int:
    """Returns the free bytes."""
    free = shutil.disk_usage(place).free
    if needed > free:
        raise UserError(
            f"the run needs {size(needed)} in {place}, which has {size(free)} free: "
            "make room, choose another --output-dir, or keep fewer checkpoints (--keep-last, --keep-every)"
        )
    return free


def try_saving(job: Job, writer: CheckpointWriter, scratch: RunFolder) -> Saving:
    """Collective. `writer` writes to `scratch`, which is gone afterwards."""
    group = job.group
    try:
        started = time.perf_counter()
        writer.save(job.record())
        copied = time.perf_counter()
        writer.wait()
        seconds = [copied - started, time.perf_counter() - copied]
        written = group.on_root(lambda: sum(file.stat().st_size for file in scratch.checkpoints.glob("*/*")))
        seen = group.gather(scratch.checkpoints.is_dir())
    except UserError as error:
        raise UserError(f"a trial checkpoint failed: {str(error).partition('; ')[0]}") from None
    finally:
        writer.close()
        if group.rank == 0:
            shutil.rmtree(scratch.path, ignore_errors=True)
    unseen_by = dict.fromkeys(host for host, sees in zip(group.hosts, seen, strict=True) if not sees)
    return Saving(written, *group.on_root(lambda: (seconds[0], seconds[1])), list(unseen_by))
