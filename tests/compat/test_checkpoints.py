"""State dicts and checkpoint files, in both shapes."""

import argparse
import io
import pickle

import h5py
import numpy as np
import pytest
import torch

from pretrain.compat import amp, checkpoint, optim, ort_trainer, set_seed
from pretrain.errors import UserError
from tests.compat.programs import Regression, assert_same, flat_state, legacy_regression, losses, regression

NAMES = ["first.weight", "first.bias", "second.weight", "second.bias"]


def started(config=None, steps=2, **options):
    trainer = regression(config or optim.AdamConfig(), **options)
    losses(trainer, range(steps))
    return trainer


def started_legacy(optimizer="AdamOptimizer", steps=2, **options):
    trainer = legacy_regression(optimizer, get_lr_this_step=lambda step: 0.1 / (1 + step), **options)
    losses(trainer, range(steps))
    return trainer


def test_the_nested_shape():
    adam, lamb = started().state_dict(), started(optim.LambConfig()).state_dict()
    assert adam.keys() == {"model", "optimizer", "trainer_options", "train_step_info"}
    assert adam["model"]["full_precision"].keys() == {*NAMES, "shift"}
    assert adam["train_step_info"] == {"optimization_step": 2, "step": 2}
    for name in NAMES:
        entry = adam["optimizer"][name]
        assert (entry["Update_Count"].tolist(), entry["Update_Count"].dtype) == ([3], np.int64)
        assert entry["Moment_1"].shape == entry["Moment_2"].shape == adam["model"]["full_precision"][name].shape
        assert lamb["optimizer"][name].keys() == {"Moment_1", "Moment_2"}
    assert lamb["optimizer"]["shared_optimizer_state"]["Step"].tolist() == [3]


def test_the_flat_shape():
    moments = {f"Moment_{number}_{name}" for number in (1, 2) for name in NAMES}
    assert started_legacy().state_dict().keys() == {*NAMES, "shift", *moments, *(f"Update_Count_{n}" for n in NAMES)}
    lamb = started_legacy("LambOptimizer", use_mixed_precision=True, loss_scaler=ort_trainer.LossScaler("s", True, 8))
    assert lamb.state_dict().keys() == {*NAMES, "shift", *moments, "Step", *(f"{name}_fp16" for name in NAMES)}
    assert lamb.state_dict()["Step"].tolist() == [3]
    Regression().load_state_dict(lamb.state_dict(include_optimizer_state=False))


@pytest.mark.parametrize("stop", [4, 7], ids=["between windows", "within a window"])
@pytest.mark.parametrize("form", ["hdf5", "state", "flat"])
@pytest.mark.parametrize("config", [optim.AdamConfig, optim.LambConfig, optim.SGDConfig])
def test_a_resumed_run_is_the_same_run(tmp_path, config, form, stop):
    def make(seed):
        return regression(
            config(lr=0.05),
            dropout=0.3,
            seed=seed,
            lr_scheduler=optim.LinearWarmupLRScheduler(10, 0.1),
            batch={"gradient_accumulation_steps": 4},
            mixed_precision={"enabled": True, "loss_scaler": amp.DynamicLossScaler(True, 64, up_scale_window=2)},
        )

    set_seed(5)
    whole, resumed = make(0), make(1)
    losses(whole, range(stop))
    if form == "hdf5":
        whole.save_checkpoint(tmp_path / "run.ortcp", {"epoch": 3})
        assert resumed.load_checkpoint(tmp_path / "run.ortcp") == {"epoch": 3}
    elif form == "state":
        resumed.load_state_dict(whole.state_dict())
    else:
        with pytest.deprecated_call():
            checkpoint.experimental_save_checkpoint(whole, tmp_path, checkpoint_state_dict={"epoch": 3})
            assert checkpoint.experimental_load_checkpoint(resumed, tmp_path, strict=True) == {"epoch": 3}
    assert resumed._train_step_info.step == stop
    assert losses(resumed, range(stop, 16)) == losses(whole, range(stop, 16))
    assert_same(resumed.state_dict(), whole.state_dict())


def test_loading_into_a_trainer_that_has_moved_on():
    trainer = started(batch={"gradient_accumulation_steps": 2})
    state, expected = trainer.state_dict(), losses(trainer, range(2, 7))
    trainer.load_state_dict(state)
    assert losses(trainer, range(2, 7)) == expected


def test_a_file_without_our_counters_still_resumes_the_schedule(tmp_path):
    whole = started_legacy(steps=3)
    torch.save({"model": dict(whole.state_dict())}, tmp_path / "old.ort.pt")
    resumed, told = started_legacy(steps=0, seed=1), started_legacy(steps=0, global_step=40)
    for trainer in (resumed, told):
        ort_trainer.load_checkpoint(trainer, tmp_path, "old")
    assert (resumed.global_step_, told.global_step_) == (3, 40)
    assert losses(resumed, range(3, 6)) == losses(whole, range(3, 6))


def test_before_the_first_step_there_is_only_the_pending_state(tmp_path):
    state = started().state_dict()
    trainer = started(steps=0)
    with pytest.warns(UserWarning, match="no state"):
        assert trainer.state_dict() == started_legacy(steps=0).state_dict() == {}
        trainer.load_state_dict(state)
        assert trainer.state_dict() is state
    with pytest.warns(UserWarning, match="nothing is saved"):
        trainer.save_as_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_strict_loading():
    trainer, other = started(), started(steps=5)
    before = trainer.state_dict()
    for change, message in (
        (lambda state: state["model"]["full_precision"].pop("first.bias"), "Missing keys.*first.bias"),
        (lambda state: state["model"]["full_precision"].update(third=np.ones(1)), "Unexpected keys.*third"),
        (lambda state: state["optimizer"]["first.bias"].pop("Moment_2"), "Missing keys.*Moment_2"),
        (lambda state: state["model"]["full_precision"].update(shift=np.ones(1)), "shift has shape"),
    ):
        change(state := other.state_dict())
        with pytest.raises(RuntimeError, match=message):
            trainer.load_state_dict(state)
        assert_same(trainer.state_dict(), before)
    with pytest.raises(AssertionError, match="LambOptimizer"):
        trainer.load_state_dict(started(optim.LambConfig()).state_dict())
    with pytest.warns(UserWarning) as caught:
        trainer.load_state_dict({"model": {"full_precision": {"shift": np.zeros(6, "f"), "third": 1}}}, strict=False)
    assert [str(warning.message).split()[2] for warning in caught] == ["optimizer", "train_step_info", "this"]
    before["model"]["full_precision"]["shift"][:] = 0
    assert_same(trainer.state_dict(), before)
    with pytest.raises(RuntimeError, match="third"):
        started_legacy().load_state_dict({"third": torch.ones(1)}, strict=True)


def test_hdf5_files(tmp_path):
    trainer, path = started(), tmp_path / "run.ortcp"
    trainer.save_checkpoint(str(path), include_optimizer_states=False)
    with h5py.File(path, "r+") as file:
        assert "optimizer" not in file
        assert file["trainer_options/optimizer_name"][()] == b"AdamOptimizer"
        assert_same(file["model/full_precision/first.bias"][()], trainer.state_dict(True)["first.bias"].numpy())
        file["pretrain/version"][()] = 2
    with pytest.raises(UserError, match="newer release"):
        trainer.load_checkpoint(path)
    with pytest.raises(FileExistsError):
        trainer.save_checkpoint(path)
    trainer.save_checkpoint(stream := io.BytesIO())
    assert trainer.load_checkpoint(stream) == {}
    with pytest.raises(AssertionError, match="got 2"):
        trainer.load_checkpoint(stream, stream)
    path.write_bytes(stream.getvalue()[:2000])
    with pytest.raises(ValueError, match="not a whole HDF5"):
        trainer.load_checkpoint(path)


def test_finding_flat_files(tmp_path):
    trainer = started_legacy()
    ort_trainer.save_checkpoint(trainer, tmp_path, "run10")
    with pytest.raises(AssertionError, match="No checkpoint found"):
        ort_trainer.load_checkpoint(trainer, tmp_path, "run1")
    with pytest.warns(UserWarning, match="overwriting"):
        ort_trainer.save_checkpoint(trainer, str(tmp_path), "run10")
    with pytest.raises(AssertionError, match="does not exist"):
        ort_trainer.save_checkpoint(trainer, tmp_path / "absent")
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"run10\.ort\.pt"):
        ort_trainer.load_checkpoint(trainer, tmp_path, "run10")


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


class WrappedTouch(Touch):
    """The same, inside the second pickle by which torch stores a tensor's memory."""

    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(Touch(self.path), 2),)


class Position:
    row = 0


def save_both(folder, entries):
    """Two functions, each of which loads `entries` from a file of one kind."""
    new, old = started(), started_legacy()
    new.save_checkpoint(folder / "run.ortcp", entries)
    ort_trainer.save_checkpoint(old, folder, checkpoint_state_dict=entries)
    return lambda: new.load_checkpoint(folder / "run.ortcp"), lambda: ort_trainer.load_checkpoint(old, folder)


def test_a_programs_own_entries_come_back(tmp_path):
    entries = {
        "arrays": [np.arange(3), np.float32(2), torch.ones(2), torch.get_rng_state()],
        "numpy_generator": list(np.random.get_state()),
        "args": argparse.Namespace(folder=tmp_path, names={"a"}),
    }
    for load in save_both(tmp_path, entries):
        assert_same(load(), entries)


@pytest.mark.parametrize("kind", [Touch, WrappedTouch])
def test_pickled_code_does_not_run(tmp_path, kind):
    with pytest.warns(UserWarning, match="saved, but"):
        loads = save_both(tmp_path, {"trap": kind(tmp_path / "touched")})
    for load in loads:
        with pytest.raises(UserError, match="plain data"):
            load()
    assert not (tmp_path / "touched").exists()


def test_a_class_that_the_program_allows_is_read(tmp_path):
    (position := Position()).row = 7
    with torch.serialization.safe_globals([Position]):
        assert [load()["at"].row for load in save_both(tmp_path, {"at": position})] == [7, 7]


def write_shards(folder, state, ranks, mixed):
    """ONNX Runtime's layout, made element by element and without the writer under test."""
    sizes = {name: state[name].numel() for name in sorted(NAMES)}
    total = sum(sizes.values())
    owners = torch.arange(total) // ((total + 32 * ranks - total % (32 * ranks)) // ranks)
    for rank in range(ranks):
        shard = {key: value for key, value in state.items() if key in ("shift", "Step") or key.endswith("_fp16")}
        shard |= {} if mixed else {name: state[name] for name in NAMES}
        for name, mine in zip(sizes, (owners == rank).split(list(sizes.values())), strict=True):
            for key in [f"Moment_1_{name}", f"Moment_2_{name}", *[name] * mixed]:
                if mine.all():
                    shard[key] = state[key]
                elif mine.any():
                    shard[f"{key}_view_{0 if mine[0] else 1}"] = state[key].flatten()[mine]
        torch.save({"model": shard, f"rank{rank}": rank}, folder / f"toy.ZeRO.{rank}.{ranks - 1}.ort.pt")


@pytest.mark.parametrize(("ranks", "mixed"), [(2, False), (4, True), (12, False)])
def test_zero_shards_merge_into_an_unsharded_trainer(tmp_path, ranks, mixed):
    def make(**options):
        scaler = ort_trainer.LossScaler("scale", False, 8)
        return started_legacy("LambOptimizer", use_mixed_precision=mixed, loss_scaler=scaler, **options)

    whole, merged, batch = make(), make(seed=1, steps=0), Regression.batch(9)
    write_shards(tmp_path, whole.state_dict(), ranks, mixed)
    assert ort_trainer.load_checkpoint(merged, tmp_path, "toy") == {f"rank{rank}": rank for rank in range(ranks)}
    assert merged.eval_step(*batch, fetches=["loss"]) == whole.eval_step(*batch, fetches=["loss"])
    assert_same(flat_state(merged), flat_state(whole))

    second = tmp_path / f"toy.ZeRO.1.{ranks - 1}.ort.pt"
    content = torch.load(second)
    with pytest.raises(RuntimeError, match="piece of a ZeRO shard"):
        merged.load_state_dict(content["model"])
    content["model"]["Step"] += 1
    torch.save(content, second)
    with pytest.raises(AssertionError, match="differ in Step"):
        ort_trainer.load_checkpoint(merged, tmp_path, "toy")
    second.unlink()
    with pytest.raises(AssertionError, match=second.name):
        ort_trainer.load_checkpoint(merged, tmp_path, "toy")
