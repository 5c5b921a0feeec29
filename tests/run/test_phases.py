"""Phases, branches and budgets."""

import json
import shutil
import signal
from collections import Counter

import numpy as np
import pytest
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pretrain.commands.check import memory, timing
from pretrain.config.request import Request
from pretrain.data.sampling.mixture import Mixture
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.plan.phase import lay_out
from pretrain.run import budget
from pretrain.run.setup import build_job
from tests.helpers import SMALL_MODEL, cli, job_of, launch, metrics, request, weights

RESULTS = ("step", "phase", "loss", "learning_rate", "loss_scale", "tokens", "total_tokens", "eval_mlm_loss")


def results(run, names=RESULTS):
    return [[row.get(name) for name in names] for row in metrics(run)]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    for name, count in {"numbers": 90, "colours": 40, "animals": 20}.items():
        documents = (" ".join(f"The {name} {n} come after {m}." for m in range(n % 9 + 2)) for n in range(count))
        (folder / f"{name}.txt").write_text("\n\n".join(documents))
    return [str(folder / f"{name}.txt") for name in ("numbers", "colours", "animals")]


@pytest.fixture
def config(small, texts, tmp_path):
    """Writes a file with these phases, and returns the flags of a run on it."""

    def write(*phases, name="phases", **top):
        top = {"data": texts[0], "objective": "mlm+nsp", "mask_rate": 0.15, "learning_rate": 2e-3} | top
        (path := tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({**top, "phases": phases}))
        return ["--config", path, *small, "--vocab-size", 120]

    return write


def three(texts):
    return (
        {"max_steps": 5, "initial_batch_size": 3, "batch_ramp_steps": 4},
        {"max_steps": 4, "data": texts[:2], "data_weights": [1, 3], "max_seq_length": 48, "global_batch_size": 7,
         "objective": "mlm", "mask_rate": 0.4, "final_mask_rate": 0.1},
        {"max_tokens": 32 * 10 * 4, "data": texts[::-1], "lr_schedule": "wsd", "decay_proportion": 1,
         "decay_shape": "1-sqrt", "learning_rate": 1e-3, "weight_decay": 0.2},
    )  # fmt: skip


@pytest.mark.parametrize("sources", [1, 2])
def test_two_phases_with_the_same_settings_are_one_run(config, texts, tmp_path, sources):
    top = {"lr_schedule": "constant", "data": texts[:sources], "data_weights": [2, 1][:sources]}
    cli(*config({"max_steps": 7}, {"max_steps": 13}, **top), "--output-dir", tmp_path / "two")
    cli(*config(**top), "--max-steps", 20, "--output-dir", tmp_path / "one")
    assert weights(tmp_path / "two") == weights(tmp_path / "one")
    assert metrics(tmp_path / "two", "phase") == [1] * 7 + [2] * 13


def test_three_phases_stopped_anywhere_equal_the_unbroken_run(config, texts, tmp_path):
    flags = [*config(*three(texts)), "--loss-scale", 2**20, "--eval-every", 3]
    cli(*flags, "--output-dir", whole := tmp_path / "whole")
    for stop in (2, 5, 7, 9, 11):
        cli(*flags, "--output-dir", broken := tmp_path / "broken", "--stop-at-step", stop)
    cli("--config", broken / "config.yaml")
    cli("--config", whole / "config.yaml", "--output-dir", tmp_path / "repeated")
    assert weights(broken) == weights(whole) == weights(tmp_path / "repeated") and results(broken) == results(whole)

    rows = metrics(whole)
    assert any(row["skipped"] for row in rows[:5]), "the later schedule must not count earlier overflows"
    assert [row["phase"] for row in rows] == [1] * 5 + [2] * 4 + [3] * 4
    assert [row["learning_rate"] for row in rows[9:]] == pytest.approx([1e-3 * (1 - (n / 4) ** 0.5) for n in range(4)])
    assert [row["total_tokens"] for row in rows] == np.cumsum(metrics(whole, "tokens")).tolist()
    assert all(27 * n <= row["tokens"] <= 32 * n for n, row in zip([3, 4, 7, 8, 10], rows, strict=False))
    assert [row["nsp_loss"] > 0 for row in rows] == [True] * 5 + [False] * 4 + [True] * 4
    assert len({row["unigram_loss"] for row in rows if "unigram_loss" in row}) == 1, "the masks stay all run"
    assert not [name for name in rows[-1] if name.startswith("eval_mlm_loss/")], "later sources hold nothing out"
    assert cli("report", whole) == 0


def test_phases_give_the_same_losses_on_other_ranks(config, texts, tmp_path):
    flags = [*config(*three(texts)), "--fp32", "--dropout", 0, "--optimizer", "stable-adamw"]
    cli(*flags, "--output-dir", tmp_path / "one")
    launch("-m", "pretrain", *flags, "--zero", "--output-dir", tmp_path / "two", "--stop-at-step", 11, ranks=2)
    cli(*flags, "--output-dir", tmp_path / "two")
    assert metrics(tmp_path / "two", "loss") == pytest.approx(metrics(tmp_path / "one", "loss"), abs=1e-4)


def bases(folder):
    found = transformers.AutoConfig.from_pretrained(folder).rope_parameters
    return found["full_attention"]["rope_theta"], found["sliding_attention"]["rope_theta"]


def test_rotary_bases_follow_the_phases_across_any_stop(config, tmp_path, monkeypatch):
    (shape := tmp_path / "shape.json").write_text(json.dumps(SMALL_MODEL | {"model_type": "modernbert"}))
    phases = [{"max_steps": 3, "global_rope_theta": 5}, {"max_steps": 3, "global_rope_theta": 900}]
    phases.append({"max_steps": 2, "local_rope_theta": 3})
    more = ["--model", shape, "--objective", "mlm", "--fp32", "--eval-every", 3, "--output-dir"]
    cli(*config(*phases), *more, whole := tmp_path / "whole")
    saved = [whole / "checkpoints" / "step-00000003", whole / "checkpoints" / "step-00000006", whole / "model"]
    assert list(map(bases, saved)) == [(5, 1e4), (900, 1e4), (900, 3)]

    with monkeypatch.context() as patch:  # the first phase's last evaluation is left to the next job
        patch.setattr("pretrain.objectives.objective.score", lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
        code = cli(*config(*phases), *more, broken := tmp_path / "broken")
    assert code == 75
    for stop in (4, 6, 7, 8):
        cli("--config", broken / "config.yaml", "--stop-at-step", stop)
    assert (
        weights(broken) == weights(whole) and results(broken) == results(whole) and bases(broken / "model") == (900, 3)
    )

    cli(*config(phases[0], {"max_steps": 5}), *more, tmp_path / "unchanged")
    pairs = zip(metrics(whole, "loss"), metrics(tmp_path / "unchanged", "loss"), strict=True)
    assert [one == other for one, other in pairs] == [True] * 3 + [False] * 5
    branch = ["--branch-from", tmp_path / "unchanged" / "checkpoints" / "step-00000003", "--stop-at-step", 6]
    cli(*branch, "--global-rope-theta", 900, "--output-dir", tmp_path / "branch")
    assert results(tmp_path / "branch") == results(whole)[3:6]
    assert bases(tmp_path / "branch" / "checkpoints" / "step-00000003") == (5, 1e4)

    with pytest.raises(UserError, match=r"phase 2 of --global-rope-theta 900\.0, not 800\.0"):
        cli(*config(phases[0], phases[1] | {"global_rope_theta": 800}, phases[2]), *more, whole)
    with pytest.raises(UserError, match="phase 2: --engine onnxruntime cannot change the rotary bases"):
        cli(*config(*phases), *more, tmp_path / "onnx", "--engine", "onnxruntime")
    shape.write_text(json.dumps(SMALL_MODEL | {"model_type": "modernbert", "local_rope_theta": 50}))
    with pytest.raises(UserError, match=r"another --model \(local_rope_theta"):
        cli(*config(*phases), *more, whole)


def test_the_mask_rate_ramps(config, texts):
    job = job_of(*config(*three(texts)))
    shares = [len(batch.labels) / batch.tokens for step in range(4, 10) for batch in job.batches(step, 200, 1)]
    assert shares == pytest.approx([0.13, 0.38, 0.28, 0.19, 0.1, 0.13], abs=0.025)


def test_appending_a_phase_continues_a_finished_run(config, texts, tmp_path):
    top, more = {"lr_schedule": "constant", "warmup_steps": 2}, {"max_steps": 5, "data": texts[:2]}
    cli(*config(**top), "--max-steps", 6, "--output-dir", grown := tmp_path / "grown")
    stored = yaml.safe_load((grown / "config.yaml").read_text())
    del stored["max_steps"]
    (grown / "config.yaml").write_text(yaml.safe_dump(stored | {"phases": [{"max_steps": 6}, more]}))
    cli("--config", grown / "config.yaml")
    cli(*config({"max_steps": 6}, more, **top), "--output-dir", tmp_path / "planned")
    assert weights(grown) == weights(tmp_path / "planned") and len(metrics(grown)) == 11


@pytest.mark.parametrize(
    ("index", "change", "words"),
    [
        (0, {"max_steps": 6}, "phase 1 of 5 steps"),
        (1, {"mask_rate": 0.3}, "phase 2 of --mask-rate 0.4, not 0.3"),
        (1, {"data_weights": [1, 1]}, r"phase 2 of other data \(--data-weights"),
        (1, {"weight_decay": 0}, "--weight-decay.*--resume-from 7"),
        (2, {"learning_rate": 0.1, "max_seq_length": 16}, None),
    ],
)
def test_a_phase_that_has_begun_cannot_change(config, texts, tmp_path, index, change, words):
    cli(*config(*(phases := three(texts))), "--output-dir", tmp_path / "run", "--stop-at-step", 7)
    phases[index].update(change)
    if words is None:
        assert cli(*config(*phases), "--output-dir", tmp_path / "run") == 0
        return
    with pytest.raises(UserError, match=words):
        cli(*config(*phases), "--output-dir", tmp_path / "run")


@pytest.mark.parametrize(
    ("phase", "words"),
    [
        ({"mask_rate": 0.2}, "phase 2 needs a length"),
        ({"max_steps": 1, "optimizer": "lamb"}, "phase 2: optimizer cannot change"),
        ({"max_steps": 1, "lenght": 3}, "phase 2: lenght is no setting"),
        ({"max_tokens": "ten"}, "phase 2: max_tokens ten: should be a count"),
        ({"max_steps": 1, "max_seq_length": 600}, "600 is beyond the model's 512"),
        ({"max_steps": 1, "global_rope_theta": 600}, "phase 2: --global-rope-theta .* not for this BERT"),
        ({"max_steps": 1, "data": "absent.txt"}, "absent.txt"),
    ],
)
def test_a_bad_phase_is_refused_before_the_first_step(config, tmp_path, phase, words):
    with pytest.raises(UserError, match=words):
        cli(*config({"max_steps": 1}, phase), "--output-dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_max_steps_scales_the_phases_and_what_they_say_in_steps(config, tmp_path):
    flags = config({"max_steps": 300, "warmup_steps": 100, "lr_schedule": "constant"}, {"max_steps": 100})
    cli(*flags, "--max-steps", 8, "--fp32", "--output-dir", tmp_path / "run", "--stop-at-step", 4)
    cli(*flags, "--max-steps", 8, "--fp32", "--output-dir", tmp_path / "run")
    cli(*flags, "--max-steps", 10, "--fp32", "--output-dir", tmp_path / "run")
    assert metrics(tmp_path / "run", "phase") == [1] * 6 + [2] * 4
    assert metrics(tmp_path / "run", "learning_rate")[:4] == [0, 1e-3, 2e-3, 2e-3]


def test_lengths_and_warmups_in_tokens(small, tmp_path):
    flags = ["--max-tokens", "3.2k", "--warmup-tokens", 640, "--final-lr-ratio", 0.5, "--fp32"]
    cli(*small, *flags, "--output-dir", tmp_path)
    expected = [0, 0.5, *(1 - n / 16 for n in range(8))]
    assert metrics(tmp_path, "learning_rate") == pytest.approx([3e-3 * each for each in expected])


def drawn(job, steps):
    """The source and the number of every sample."""
    for step in steps:
        phase = job.plan.phase(step)
        first, count = phase.samples(step)
        source, numbers, _ = job._orders[phase.index].locate(first + np.arange(count))
        blend = job.inputs.blends[phase.index]
        yield from ((blend.names[s], len(blend.sources[s]), n) for s, n in zip(source, numbers, strict=True))


@given(st.data())
def test_no_sample_repeats_before_its_source_has_given_all(small, texts, data):
    def phase(is_first):
        chosen = data.draw(st.lists(st.sampled_from(texts), min_size=1, unique=True))
        weights = data.draw(st.lists(st.integers(1, 5), min_size=len(chosen), max_size=len(chosen)))
        how = data.draw(st.sampled_from([{"data_weights": weights}, {"data_temperature": 3}, *[{}] * (not is_first)]))
        sizes = {
            name: data.draw(st.integers(1, 30)) for name in ("max_steps", "global_batch_size", "initial_batch_size")
        }
        return {"data": texts if is_first else chosen, **({"data_temperature": 2} if is_first else how), **sizes}

    phases = [phase(number == 0) for number in range(data.draw(st.integers(2, 4)))]
    job = build_job(Request.of(request(*small).flags | {"phases": phases}), Group())
    seen = {}
    for name, size, number in drawn(job, range(job.plan.max_steps)):
        if len(epoch := seen.setdefault(name, set())) == size:
            epoch.clear()
        assert number not in epoch
        epoch.add(number)


def test_temperature_evens_the_sources_out(config, texts):
    job = job_of(*config(data=texts, data_temperature=2))
    counts, sizes = Counter(name for name, _, _ in drawn(job, range(300))), np.array([len(s) for s in job.data.sources])
    assert [counts[name] for name in job.inputs.blends[0].names] == pytest.approx(
        3000 * sizes**0.5 / sum(sizes**0.5), abs=2
    )


def test_a_mixture_of_billions_counts_exactly():
    sizes = [7 * 10**9 + 1, 5 * 10**9, 3]
    mixture = Mixture([range(size) for size in sizes], sizes, [0, 1, 2], [0, 0, 0], 0, 0)
    start = 11 * 10**9
    source, _, _ = mixture.locate(start + np.arange(1000))
    assert (
        np.bincount(source, minlength=3).tolist()
        == np.subtract(mixture.taken(start + 1000), mixture.taken(start)).tolist()
    )
    assert mixture.taken(sum(sizes)) == sizes


@pytest.fixture(scope="module")
def parent(small, tmp_path_factory):
    flags = [*small, "--warmup-steps", 3, "--keep-every", 4, "--optimizer", "stable-adamw", "--loss-scale", 2**20]
    cli(
        *flags, "--lr-schedule", "constant", "--max-steps", 20, "--output-dir", run := tmp_path_factory.mktemp("parent")
    )
    return run, flags


@pytest.mark.parametrize("decay", [[], ["--decay-proportion", 0.25]])
def test_a_decay_branch_is_the_unbroken_run_and_outlives_its_parent(parent, tmp_path, decay):
    run = shutil.copytree(parent[0], tmp_path / "parent")
    wsd = ["--lr-schedule", "wsd", "--decay-shape", "1-sqrt", "--final-lr-ratio", 0.1, "--max-steps", 16]
    branch = ["--branch-from", run / "checkpoints" / "step-00000008", *wsd, *decay, "--output-dir", tmp_path / "branch"]
    cli(*branch, "--stop-at-step", 10)
    assert {p.relative_to(run): p.read_bytes() for p in run.rglob("*.*") if p.is_file()} == {
        p.relative_to(parent[0]): p.read_bytes() for p in parent[0].rglob("*.*") if p.is_file()
    }
    shutil.rmtree(run)
    cli(*branch, "--stop-at-step", 12)
    cli("--config", tmp_path / "branch" / "config.yaml")
    cli(*parent[1], *wsd, "--decay-proportion", 0.5, *decay, "--output-dir", tmp_path / "whole")
    assert weights(tmp_path / "branch") == weights(tmp_path / "whole")
    assert results(tmp_path / "branch") == results(tmp_path / "whole")[8:] and cli("report", tmp_path / "branch") == 0


def test_a_branch_on_other_data_is_a_second_phase(parent, config, texts, tmp_path):
    what_if = {"data": texts[:1], "global_batch_size": 6}
    flags = ["--data", texts[0], "--global-batch-size", 6, "--max-steps", 12, "--output-dir", tmp_path / "branch"]
    for more in (["--stop-at-step", 9], []):
        cli("--branch-from", parent[0] / "checkpoints" / "step-00000008", *flags, *more)
    as_chosen = dict.fromkeys(["objective", "mask_rate", "learning_rate"])
    phases = config({"max_steps": 8}, {"max_steps": 4, **what_if}, data=[], lr_schedule="constant", **as_chosen)
    cli(*phases, *parent[1], "--output-dir", tmp_path / "whole")
    assert weights(tmp_path / "branch") == weights(tmp_path / "whole")
    with pytest.raises(UserError, match="--seed 0, not 1"):
        cli("--branch-from", parent[0], "--seed", 1, "--output-dir", tmp_path / "refused")
    with pytest.raises(UserError, match="no branch"):
        cli("--branch-from", parent[0], "--output-dir", parent[0])


def test_a_branch_of_a_phased_run_decays_from_where_it_is(config, texts, tmp_path):
    phases = (
        {"max_steps": 3},
        {"max_steps": 9, "lr_schedule": "constant", "learning_rate": 1e-3, "global_batch_size": 4},
    )
    cli(*config(*phases), "--fp32", "--stop-at-step", 6, "--output-dir", tmp_path / "parent")
    cli("--branch-from", tmp_path / "parent", "--lr-schedule", "wsd", "--max-steps", 10, "--output-dir", tmp_path / "b")
    assert metrics(tmp_path / "b", "learning_rate") == pytest.approx([1e-3, 0.75e-3, 0.5e-3, 0.25e-3])
    assert max(metrics(tmp_path / "b", "tokens")) <= 4 * 32


WSD = {"lr_schedule": "wsd", "learning_rate": 1e-3, "warmup_steps": 0}
DECAY = ["--lr-schedule", "wsd", "--max-steps", 14]
IN_SECOND_PHASE = [{"max_steps": 2}, {"max_steps": 98, **WSD}]


@pytest.mark.parametrize(
    ("phases", "top", "flags", "rates"),
    [
        ([], WSD | {"max_steps": 100}, DECAY, [1, 0.5]),
        ([], WSD | {"max_steps": 100}, ["--max-steps", 14], [1, 0.5]),
        ([{"max_steps": 100, **WSD, "decay_proportion": 0.5}], {}, DECAY, [1, 0.5]),
        (IN_SECOND_PHASE, {}, DECAY, [1, 0.5]),
        (IN_SECOND_PHASE, {}, [*DECAY, "--decay-shape", "1-sqrt"], [1, 1 - 0.5**0.5]),
        (IN_SECOND_PHASE, {}, ["--learning-rate", 3e-3, "--stop-at-step", 14], [3, 3]),
        ([{"max_steps": 13, **WSD, "decay_proportion": 0}, {"max_steps": 1, "learning_rate": 5e-3}], {},
         ["--micro-batch-size", 5], [1, 5]),
    ],
)  # fmt: skip
def test_a_branch_starts_from_the_schedule_in_force(config, tmp_path, caplog, phases, top, flags, rates):
    cli(*config(*phases, **top), "--fp32", "--stop-at-step", 12, "--output-dir", tmp_path / "parent")
    for stop in (["--stop-at-step", 13], []):
        cli("--branch-from", tmp_path / "parent", *flags, *stop, "--output-dir", tmp_path / "branch")
    assert metrics(tmp_path / "branch", "learning_rate") == pytest.approx([1e-3 * each for each in rates])
    assert "cannot write" not in caplog.text


RAMPED = {"initial_batch_size": 2, "global_batch_size": 10, "batch_ramp_steps": 8}
CONSTANT = {"lr_schedule": "constant", "learning_rate": 1e-3, "warmup_steps": 0}


@pytest.mark.parametrize("is_phased", [False, True])
@pytest.mark.parametrize(
    ("step", "flags", "batches"),
    [
        (4, [], [6, 7, 8, 9, 10, 10, 10, 10]),
        (4, ["--mask-rate", 0.3], [6, 7, 8, 9, 10, 10, 10, 10]),
        (4, ["--global-batch-size", 4], [4] * 8),
        (9, [], [10] * 3),
    ],
)
def test_a_decay_branch_keeps_to_a_batch_ramp(config, tmp_path, is_phased, step, flags, batches):
    """The rate falls with the samples, from the branch's first step."""
    ramped = {"max_steps": 20, **RAMPED}
    parent = config(ramped, **CONSTANT) if is_phased else config(**ramped, **CONSTANT)
    cli(*parent, "--fp32", "--stop-at-step", step, "--output-dir", tmp_path / "parent")
    branch = ["--branch-from", tmp_path / "parent", "--lr-schedule", "wsd", "--max-steps", 12, *flags]
    for stop in (["--stop-at-step", step + 1], []):
        cli(*branch, *stop, "--output-dir", run := tmp_path / "branch")
    phases = lay_out(json.loads(max(run.glob("checkpoints/*/checkpoint.json")).read_text())["settings"])
    assert [phases[-1].samples(each)[1] for each in range(step, 12)] == batches
    left = [sum(batches[each:]) / sum(batches) for each in range(len(batches))]
    assert metrics(run, "learning_rate") == pytest.approx([1e-3 * each for each in left])


def test_a_branch_says_what_it_cannot_do_and_keeps_its_mask_rate(config, tmp_path, caplog):
    ramp = {"max_steps": 5, "mask_rate": 0.5, "final_mask_rate": 0.1}
    cli(*config(ramp, {"max_steps": 2}), "--stop-at-step", 3, "--output-dir", tmp_path / "parent")
    branch = ["--branch-from", tmp_path / "parent", "--output-dir", tmp_path / "branch"]
    with pytest.raises(UserError, match="give --max-steps, or --decay-proportion"):
        cli(*branch, "--lr-schedule", "wsd", "--budget-minutes", 1)
    with pytest.raises(UserError, match="batch ramp of its own"):
        cli(*branch, "--lr-schedule", "wsd", "--max-steps", 9, "--initial-batch-size", 2)
    cli(*branch, "--document-break", "line")
    assert "--document-break line has no effect" in caplog.text and "phases after phase 1" in caplog.text
    added = yaml.safe_load((tmp_path / "branch" / "config.yaml").read_text())["phases"][-1]
    assert (added["mask_rate"], added["final_mask_rate"]) == pytest.approx((0.3, 0.1))


@pytest.mark.parametrize("stored", [False, True])
def test_new_lengths_leave_the_phases_warmups_alone(config, tmp_path, stored):
    """A budget moves the lengths in the same way."""
    flags = config({"max_steps": 8, "warmup_steps": 4}, {"max_steps": 8, "warmup_proportion": 0.5})
    for steps in (8, 10, 12):
        cli(*flags, "--fp32", "--max-steps", steps, "--output-dir", run := tmp_path / "run")
        flags = ["--config", run / "config.yaml"] if stored else flags
    assert [each["warmup_steps"] for each in yaml.safe_load((run / "config.yaml").read_text())["phases"]] == [2, 2]


def test_the_end_of_a_phase_is_kept_though_the_next_was_appended_later(config, tmp_path):
    flags = ["--keep-last", 1, "--checkpoint-every", 1, "--warmup-steps", 0, "--fp32", "--output-dir", tmp_path / "run"]
    for phases in ([{"max_steps": 2}], [{"max_steps": 2}, {"max_steps": 3, "learning_rate": 1e-2}]):
        cli(*config(*phases), *flags)
    assert sorted(each.name for each in tmp_path.glob("run/checkpoints/*")) == ["step-00000002", "step-00000005"]


@pytest.mark.parametrize("phased", [False, True])
def test_a_budget_ends_on_time_though_the_pace_changes_and_can_be_repeated(config, tmp_path, monkeypatch, phased):
    """On a clock that only micro-batches move, and at half the pace from its 20th second on."""
    from pretrain import Trainer

    clock, accumulate = [0.0], Trainer.accumulate

    def slowly(*arguments, **options):
        clock[0] += 0.25 if clock[0] < 20 else 0.5
        accumulate(*arguments, **options)

    monkeypatch.setattr(Trainer, "accumulate", slowly)
    monkeypatch.setattr(budget, "time", fake := type("Clock", (), {"monotonic": staticmethod(lambda: clock[0])}))
    monkeypatch.setattr("pretrain.run.setup.time.monotonic", fake.monotonic)
    phases = [
        {"max_steps": 300, "initial_batch_size": 5, "batch_ramp_steps": 100, "warmup_proportion": 0.1},
        {"max_steps": 100, "final_mask_rate": 0.3},
    ]
    flags = [*config(*phases * phased), "--lr-schedule", "wsd", "--final-lr-ratio", 0.1, "--eval-samples", 2, "--fp32"]
    for more in (["--stop-at-step", 50], [], []):
        cli(*flags, "--budget-minutes", 1, "--output-dir", run := tmp_path / "run", *more)
    rows, stored = metrics(run), yaml.safe_load((run / "config.yaml").read_text())
    spent = json.loads(max(run.glob("checkpoints/*/checkpoint.json")).read_text())["observers"]["budget"][
        "seconds_spent"
    ]
    assert spent == pytest.approx(60, rel=0.04) and rows[-1]["learning_rate"] == pytest.approx(2e-4, abs=8e-5)
    assert stored["budget_minutes"] is None and 0 < len(stored["earlier_lengths"]) < 25
    assert not phased or 0.15 < metrics(run, "phase").count(2) / len(rows) < 0.35
    cli("--config", run / "config.yaml", "--output-dir", tmp_path / "again")
    assert weights(tmp_path / "again") == weights(run)


def test_check_rehearses_every_phase(config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(timing, "_ENOUGH", ((2, 0),))
    monkeypatch.setattr(memory, "_MOST_TOKENS", 256)
    long = {"max_steps": 3, "max_seq_length": 512, "global_batch_size": 4}
    assert cli("check", *config({"max_steps": 2}, long), "--output-dir", tmp_path / "run") == 0
    assert capsys.readouterr().out.count("\nSpeed ") == 2
    huge = long | {"global_batch_size": 500_000, "micro_batch_size": 500_000}
    with pytest.raises(UserError, match=r"in phase 2, .*the run needs"):
        cli("check", *config({"max_steps": 2}, huge), "--output-dir", tmp_path / "run")


@pytest.mark.parametrize("length", [["--max-tokens", 3000], ["--epochs", 0.3]])
@pytest.mark.parametrize("phases", [[], [{"max_tokens": 5000}, {"max_tokens": 2000}]])
def test_a_ramp_of_no_stated_length_resumes_as_it_began(config, tmp_path, length, phases):
    flags = [
        *config(*phases),
        "--initial-batch-size",
        2,
        *(length if not phases else ["--max-steps", 17]),
        "--output-dir",
    ]
    cli(*flags, tmp_path / "whole")
    for more in (["--stop-at-step", 3], [], []):
        cli(*flags, run := tmp_path / "run", *more)
    assert weights(run) == weights(tmp_path / "whole") and not (run / "set-aside").exists()


def test_a_resumed_branch_refuses_its_parents_value_and_a_new_one_an_idle_flag(parent, tmp_path):
    branch = ["--branch-from", parent[0] / "checkpoints" / "step-00000008", "--output-dir", tmp_path / "branch"]
    with pytest.raises(UserError, match="--decay-proportion has no effect"):
        cli(*branch, "--decay-proportion", 0.5)
    cli(*branch, "--mask-rate", 0.2, "--stop-at-step", 9)
    with pytest.raises(UserError, match=r"--mask-rate 0\.2, not 0\.3"):
        cli(*branch, "--mask-rate", 0.3)
    cli(*branch, "--stop-at-step", 10)
    assert metrics(tmp_path / "branch", "phase") == [2, 2]
