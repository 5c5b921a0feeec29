"""Ends a job in which a rank has stalled, and names the rank.

The usual channel between ranks is the very thing that is stuck, so each rank's watchdog reports through a file.
"""

import contextlib
import faulthandler
import json
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from pretrain.parallel import Group
from pretrain.parallel.launcher import say
from pretrain.store.files import write_json

_ROLL_CALL_SECONDS = 5.0


@contextlib.contextmanager
def watch_start_up(group: Group, folder: Path, timeout: float, prefix: str = ".alive-") -> Iterator[None]:
    """Collective. Tokenizing may take hours, so all that is asked of a rank here is that it is not dead or frozen.

    Each rank rewrites a file, and watches that of the next rank.
    """
    group.stall_timeout = timeout
    finished, following = threading.Event(), (group.rank + 1) % group.size
    mine, theirs = (folder / f"{prefix}{rank}" for rank in (group.rank, following))

    def watch() -> None:
        tick, seen, silent = timeout / 10, "", 0.0
        while not finished.wait(tick):
            try:
                mine.write_text(str(time.time_ns()))
                now = theirs.read_text() if theirs.exists() else ""
            except OSError:  # the disk's fault, not the rank's
                continue
            silent, seen = (silent + tick if now == seen else 0), now
            if silent >= timeout + _ROLL_CALL_SECONDS:
                group.give_up(
                    f"error: rank {following} on {group.hosts[following]} has not answered for {timeout:g} s "
                    f"(--stall-timeout): it is dead or frozen, or does not see {folder}"
                )
                return

    thread = threading.Thread(target=watch, name="start-up watchdog", daemon=True)
    thread.start()
    try:
        yield
        group.barrier()
    finally:
        finished.set()
        thread.join()
        with contextlib.suppress(OSError):
            mine.unlink()


class Watchdog:
    def __init__(self, group: Group, folder: Path, timeout: float, on_stall: Callable[[str], None]) -> None:
        self._group, self._folder, self._timeout, self._on_stall = group, folder, timeout, on_stall
        self._beats = 0
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._group.on_root(self._clear_reports)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._thread.join()  # it can hold the last reference to tensors, and freeing them while Python exits aborts

    def beat(self) -> None:
        """Progress that involves no other rank. Every collective counts by itself."""
        self._beats += 1

    def _clear_reports(self) -> None:
        for path in self._folder.glob("rank-[0-9]*.*"):
            path.unlink()
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _progress(self) -> tuple[int, int]:
        return self._beats, self._group.collectives

    def _watch(self) -> None:
        # Counting ticks, not reading a clock, so that a job which the scheduler suspends is not taken for stalled.
        tick, seen, idle = min(0.5, self._timeout / 4), self._progress(), 0.0
        while not self._finished.wait(tick):
            idle, seen = (idle + tick if seen == self._progress() else 0), self._progress()
            if idle >= self._timeout:
                self._roll_call(seen)
                idle = 0

    def _roll_call(self, seen: tuple[int, int]) -> None:
        group, mine = self._group, self._folder / f"rank-{self._group.rank}.json"
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            write_json(
                mine, {"collectives": group.collectives, "waiting": group.waiting, "gpu_done": _gpu_is_done(group)}
            )
            with mine.with_suffix(".txt").open("w") as stacks:
                faulthandler.dump_traceback(stacks)
        if self._finished.wait(_ROLL_CALL_SECONDS) or seen != self._progress():
            mine.unlink(missing_ok=True)
            return
        reports = {}
        for rank in range(group.size):
            with contextlib.suppress(OSError, ValueError):
                reports[rank] = json.loads((self._folder / f"rank-{rank}.json").read_bytes())
        if group.rank != min(reports, default=group.rank):
            time.sleep(_ROLL_CALL_SECONDS)
            group.abort(1)
        message = (
            f"no progress for {self._timeout:g} s (--stall-timeout): {blame(reports, group.hosts)}; "
            f"the ranks' stacks are in {self._folder}"
        )
        say(f"pretrain: error: {message}")
        with contextlib.suppress(OSError):
            self._on_stall(message)
        if (interrupt := group.interrupt) is None:
            group.abort(1)
        interrupt(message)
        while not self._finished.wait(_ROLL_CALL_SECONDS):  # cleaning up may wait for the thread that is stuck
            interrupt(message)


def _gpu_is_done(group: Group) -> bool:
    try:
        return group.gpu_is_done()
    except RuntimeError:  # a GPU that has failed
        return False


def blame(reports: dict[int, Any], hosts: list[str]) -> str:
    """A rank that sent no report is dead, frozen or still at work. Failing that, the others wait for the one behind."""
    suspects, what = [rank for rank in range(len(hosts)) if rank not in reports], "not answering"
    if not suspects and len({report["collectives"] for report in reports.values()}) == 1:
        suspects = [rank for rank, report in reports.items() if not report.get("gpu_done", True)]
        what = "stuck on the GPU, in a pass that the other GPUs have finished"
    if not suspects:
        places = {rank: (report["collectives"], not report["waiting"]) for rank, report in reports.items()}
        fewest = min(count for count, _ in places.values())
        suspects, what = [rank for rank, place in places.items() if place == (fewest, True)], "stuck"
    if not suspects or len(suspects) == len(hosts) > 1:
        return "all ranks stand at the same place, which points to the network or the devices"
    named = ", ".join(f"rank {rank} on {hosts[rank]}" for rank in suspects[:8])
    return f"{named}{' and others' * (len(suspects) > 8)} {'is' if len(suspects) == 1 else 'are'} {what}"
