"""Random histories of a small run, held against a simple model of what its folder must contain."""

import itertools
import json
import math
import os
import shutil
import signal
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pretrain.errors import UserError
from pretrain.run.job import Job
from tests.cluster.faults import checkpoints, status
from tests.helpers import ROOT, cli, metrics, weights
from tests.run.killed_job import run_until_killed

EVERY, KEEP = 3, 2
ANY = st.sampled_from(range(12))  # taken modulo what there is to choose from
ENDINGS = st.one_of(
    st.tuples(st.just("finish"), st.just(0)),
    st.tuples(st.just("stop"), st.integers(1, 5)),  # after so many steps
    st.tuples(st.sampled_from(["SIGUSR1", "SIGTERM", "SIGINT"]), st.integers(1, 5)),
    st.tuples(st.just("kill"), st.sampled_from(range(1, 70))),  # before that change to the disk
)


@dataclass
class Run:
    """The model. Every rollback takes a new learning rate, so a rate tells which history a step belongs to."""

    path: Path
    length: int
    rates: dict[int, float]  # each from its step on
    rollback: int = 0  # that the run's command asks for, again and again, as a requeued job's does
    is_settled: bool = False  # its last job left in good order, and nothing has been purged since

    @property
    def rate(self):
        return self.rates[max(self.rates)]

    def rate_of(self, step):
        return self.rates[max(first for first in self.rates if first < step)]

    def go_back(self, step):
        self.rates = {first: rate for first, rate in self.rates.items() if first < step}

    def checkpoint(self, step):
        return self.path / "checkpoints" / f"step-{step:08d}"

    def start(self):
        """The step that the next job must go on from."""
        records = (json.loads((self.checkpoint(n) / "checkpoint.json").read_text()) for n in checkpoints(self.path))
        return max(
            [self.rollback, *(each["step"] for each in records if each["settings"]["learning_rate"] == self.rate)]
        )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def history(files):
    """What must never be lost, wherever in the folder it is: each row, by its time, each model, and the user's file."""
    lines = (line for path, data in files.items() if path.name == "metrics.jsonl" for line in data.splitlines())
    kept = {data for path, data in files.items() if path.match("model/model.safetensors") or path.name == "notes.txt"}
    # A row whose evaluation was cut short waits in its checkpoint, while the next job completes it.
    waiting = (
        json.loads(data)["observers"]["evaluation"]["unfinished_row"]
        for path, data in files.items()
        if path.match("step-*/checkpoint.json")
    )
    return kept | {(row["step"], row["seconds"]) for row in [*map(json.loads, lines), *waiting] if row}


class Histories(RuleBasedStateMachine):
    def __init__(self, flags, tally):
        super().__init__()
        self.folder, self.tally, self.numbers = Path(tempfile.mkdtemp()), tally, itertools.count(1)
        self.flags, self.runs = [*flags, "--cache-dir", self.folder / "cache"], []

    @initialize(length=st.integers(7, 12), ending=ENDINGS)
    def begin(self, length, ending):
        self.runs.append(run := Run(self.new_path(), length, {0: 1e-3}))
        run.path.mkdir()
        (run.path / "notes.txt").write_text("mine")
        self.job(run, ending)

    @rule(which=ANY, ending=ENDINGS, by_its_config=st.booleans())
    def go_on(self, which, ending, by_its_config):
        self.job(self.pick(which), ending, by_its_config)

    @rule(which=ANY, more=st.integers(1, 7), ending=ENDINGS, by_its_config=st.booleans())
    def extend(self, which, more, ending, by_its_config):
        (run := self.pick(which)).length += more
        self.tally["extensions"] += 1
        self.job(run, ending, by_its_config)

    @rule(which=ANY, to=ANY, ending=ENDINGS)
    def roll_back(self, which, to, ending):
        run = self.pick(which)
        if steps := [step for step in checkpoints(run.path) if step <= run.start() and step < run.length]:
            run.rollback = steps[to % len(steps)]
            run.go_back(run.rollback)
            run.rates[run.rollback] = 1e-3 + 1e-5 * next(self.numbers)
            self.tally["rollbacks"] += 1
            self.job(run, ending)

    @rule(which=ANY, copy=st.booleans())
    def move_or_copy(self, which, copy):
        run = self.pick(which)
        if copy:
            self.runs.append(replace(run, path=shutil.copytree(run.path, self.new_path()), rates=dict(run.rates)))
        else:
            run.path = run.path.rename(self.new_path())
        self.tally["copies" if copy else "moves"] += 1

    @rule(which=ANY, what=st.sampled_from(["newest", "all", "cache"]))
    def purge(self, which, what):
        run = self.pick(which)
        steps = checkpoints(run.path)
        if what == "cache":
            for path in contents(self.folder / "cache"):
                path.unlink()
        elif not run.is_settled:
            return
        elif what == "newest" and len(steps) > 1:
            shutil.rmtree(run.checkpoint(steps[-1]))
            run.go_back(steps[-2])
            run.rollback, run.is_settled = 0, False
        else:  # it is refused, and then the user restores a backup
            backup = (run.path / "checkpoints").rename(self.new_path())
            before = contents(run.path)
            with pytest.raises(UserError, match=r"no checkpoint|holds none now"):
                cli(*self.command(run))
            assert contents(run.path) == before
            backup.rename(run.path / "checkpoints")
        self.tally["purges"] += 1

    def teardown(self):
        """Whatever has happened, each run ends as an unbroken one with its rates would."""
        try:
            for run in self.runs:
                self.job(run, ("finish", 0))
                spans = itertools.pairwise([*run.rates, run.length])
                phases = [{"max_steps": end - first, "learning_rate": run.rates[first]} for first, end in spans]
                (config := self.folder / "unbroken.yaml").write_text(yaml.safe_dump({"phases": phases}))
                cli(
                    "--config",
                    config,
                    *self.flags,
                    "--checkpoint-every",
                    1000,
                    "--output-dir",
                    whole := self.new_path(),
                )
                assert weights(run.path) == weights(whole) and metrics(run.path, "loss") == metrics(whole, "loss")
                events = EventAccumulator(str(run.path / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False)
                assert [each.step for each in events.Reload().Scalars("train/loss")] == metrics(whole, "step")
            self.tally["sequences"] += bool(self.runs)
        finally:
            shutil.rmtree(self.folder)

    def job(self, run, ending, by_its_config=False):
        start, before, saved = run.start(), contents(self.folder), checkpoints(run.path)
        earlier_rows = metrics(run.path)[: start - 1] if start else []
        end, state = self.train(run, self.command(run, by_its_config), start, *ending)
        after, steps = contents(self.folder), checkpoints(run.path)
        self.tally[state] += 1
        run.is_settled = state != "killed"

        def part(files, is_own=True):
            own = {path: data for path, data in files.items() if path.is_relative_to(run.path) == is_own}
            return {path: data for path, data in own.items() if not path.is_relative_to(self.folder / "cache")}

        assert part(after, False) == part(before, False), "another folder has changed"
        assert history(part(after)) >= history(part(before))
        later = (run.checkpoint(step) / "optimizer.safetensors" for step in saved if step > start)
        assert {before[path] for path in later} <= set(part(after).values()), "a later checkpoint was not set aside"
        assert run.start() >= start and max(steps, default=0) >= start
        for path, data in part(after).items():
            if path.suffix == ".json" and "/." not in f"/{path.relative_to(run.path)}":
                json.loads(data, parse_constant=pytest.fail)
        if state == "killed":
            return

        rows = metrics(run.path)
        assert status(run.path) == (state, end) and rows[: len(earlier_rows)] == earlier_rows
        assert [(row["step"], row["learning_rate"]) for row in rows] == [(n, run.rate_of(n)) for n in range(1, end + 1)]
        made = sorted({*(n for n in saved if n <= start), *(n for n in range(start + 1, end) if n % EVERY == 0), end})
        assert set(made[-KEEP:]) <= set(steps) <= set(made)
        assert end == start or len(steps) <= KEEP + 2  # the best, and the last healthy one
        assert not (run.path / "lock").exists() and (run.path / "model").exists() == (state == "finished")
        assert state != "finished" or weights(run.path) == after[run.checkpoint(end) / "model.safetensors"]

    def train(self, run, command, start, how, number):
        """Runs the job. Returns the step and the state that it must have ended with."""
        step = start + number
        if how == "kill":
            return run.length, "killed" if run_until_killed(command, number) else "finished"
        if how == "stop" and step < run.length:
            assert cli(*command, "--stop-at-step", step) == 0
            return step, "stopped"
        if how.startswith("SIG") and step <= run.length:  # in the last step it cuts the evaluation short
            weigh = Job.weigh

            def weigh_and_signal(job, batches):
                if job.trainer.steps + 1 == step:
                    signal.raise_signal(signal.Signals[how])
                return weigh(job, batches)

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Job, "weigh", weigh_and_signal)
                assert cli(*command) == 75
            return step, "interrupted"
        assert cli(*command) == 0
        return run.length, "finished"

    def command(self, run, by_its_config=False):
        if by_its_config and run.is_settled:
            return ["--config", run.path / "config.yaml", "--max-steps", run.length]
        own = ["--output-dir", run.path, "--max-steps", run.length, "--learning-rate", run.rate]
        return [*self.flags, *own, *["--resume-from", run.rollback] * bool(run.rollback)]

    def pick(self, number):
        return self.runs[-1 - number % len(self.runs)]

    def new_path(self):
        return self.folder / f"folder-{next(self.numbers)}"


@pytest.fixture(scope="module")
def explore():
    """Runs so many sequences from a seed, and counts what happened in them."""
    stored = ROOT / "tests" / "stored" / "v1"
    flags = ["--data", stored / "corpus", "--model", stored / "config.json", "--device", "cpu", "--fp32"]
    flags += ["--max-seq-length", 16, "--global-batch-size", 4, "--eval-samples", 4, "--dropout", 0.1]
    flags += ["--lr-schedule", "constant", "--warmup-steps", 0, "--checkpoint-every", EVERY, "--keep-last", KEEP]

    def explore(sequences, number, tally):
        # A kill races with the thread that saves, so a sequence cannot be replayed exactly, or shrunk.
        options = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}
        limits = settings(max_examples=sequences, stateful_step_count=10, **options)
        run_state_machine_as_test(seed(number)(lambda: Histories(flags, tally)), settings=limits)

    return explore


def test_a_few_histories(explore):
    explore(6, 0, tally := Counter())
    assert all(tally[each] for each in ("finished", "stopped", "interrupted", "killed", "rollbacks", "purges")), tally


@pytest.mark.long
@pytest.mark.timeout(0)
def test_as_many_histories_as_fit_in_half_an_hour(explore):
    """At least 100. PRETRAIN_TEST_SEQUENCES gives a number instead."""
    count, tally, seeds = os.environ.get("PRETRAIN_TEST_SEQUENCES"), Counter(), itertools.count(1)
    least, deadline = (int(count), -math.inf) if count else (100, time.monotonic() + 28 * 60)
    while tally["sequences"] < least or time.monotonic() < deadline:
        explore(min(25, least - tally["sequences"]) if count else 25, next(seeds), tally)
    print(dict(tally))
