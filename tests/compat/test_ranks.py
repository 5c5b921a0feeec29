"""Three real ranks, with and without ZeRO, against one process that accumulates the same micro-batches."""

import h5py
import pytest
import torch

from pretrain.compat import checkpoint
from tests.compat.on_ranks import CASES, make
from tests.compat.programs import assert_same, flat_state, losses
from tests.helpers import ROOT, launch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch("-m", "tests.compat.on_ranks", folder, ranks=3, cwd=ROOT, env={"CUDA_VISIBLE_DEVICES": ""})
    return folder


@pytest.mark.parametrize("case", CASES)
def test_ranks_only_split_the_work_and_their_files_merge(folder, case):
    alone, nested, flat = make(case, 6), make(case, 6, seed=1), make(case, 6, seed=1)
    for trainer in (alone, nested, flat):
        losses(trainer, range(18 if trainer is alone else 6))
    paths = [folder / f"{case}.{rank}.ortcp" for rank in ([1] if case == "plain" else [2, 0, 1])]
    assert nested.load_checkpoint(*paths) == {"epoch": 1}
    with pytest.deprecated_call():
        checkpoint.experimental_load_checkpoint(flat, folder, case)
    assert nested._train_step_info.optimization_step == flat._train_step_info.optimization_step == 3
    assert_same(flat_state(nested), flat_state(flat))
    torch.testing.assert_close(flat_state(nested), flat_state(alone), rtol=2e-3 if case == "lamb" else 1e-5, atol=1e-6)
    assert_same(checkpoint.aggregate_checkpoints(paths), nested.state_dict(pytorch_format=True))


def test_shards_have_onnx_runtimes_layout(folder):
    # By name: first.bias 20, first.weight 120, second.bias 2, second.weight 40. Padded to 192, a run is 64.
    expected = [
        {"first.bias": 20, "first.weight_view_0": 44},
        {"first.weight_view_1": 64},
        {"first.weight_view_1": 12, "second.bias": 2, "second.weight": 40},
    ]
    for rank, sizes in enumerate(expected):
        state = torch.load(folder / f"old.ZeRO.{rank}.2.ort.pt")["model"]
        assert {key[9:]: value.numel() for key, value in state.items() if key.startswith("Moment_1_")} == sizes
    with h5py.File(folder / "lamb.1.ortcp") as file:
        assert file["model/full_precision/first.weight"].shape == (64,)
        assert file["partition_info/first.weight/original_dim"][()].tolist() == [20, 6]


def test_shards_must_be_all_there_and_from_one_run(folder):
    paths = sorted(folder.glob("adam.*.ortcp"))
    options = checkpoint.aggregate_checkpoints(paths, pytorch_format=False)["trainer_options"]
    assert (options["world_rank"], options["world_size"], options["zero_stage"]) == (0, 1, 0)
    with pytest.raises(AssertionError, match="expected 3 shards"):
        checkpoint.aggregate_checkpoints(paths[:2])
    with pytest.raises(AssertionError, match="differ in mixed_precision"):
        checkpoint.aggregate_checkpoints([*paths[:2], folder / "lamb.2.ortcp"])
