import copy

import pytest
import torch

from pretrain import Trainer, optim
from pretrain.errors import DivergedError
from pretrain.parallel import Group
from tests.helpers import DEVICES, ROOT, SLOW_IF_SIMULATED, launch
from tests.trainer import scenarios


@pytest.mark.parametrize("post_accumulation", [True, False])
@pytest.mark.parametrize(
    ("accumulation", "device"),
    [
        (1, "cpu"),
        (8, "cpu"),
        pytest.param(1, "cuda", marks=pytest.mark.gpu),
        pytest.param(8, "cuda", marks=[pytest.mark.gpu, SLOW_IF_SIMULATED]),
    ],
)
@pytest.mark.parametrize("own_schedule", [True, False])
@pytest.mark.parametrize("own_scaler", [True, False])
def test_internal_equals_external(post_accumulation, accumulation, own_schedule, own_scaler, device):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # the repeatable one
        scenarios.internal_equals_external(Group(), post_accumulation, accumulation, own_schedule, own_scaler, device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_real_overflow_halves_the_scale_and_changes_nothing_else(device):
    scenarios.an_overflow_on_one_rank_skips_the_update_on_all(Group(), device)


@pytest.mark.parametrize(
    ("ranks", "launcher"), [pytest.param(3, "mpich", marks=pytest.mark.long), (2, "openmpi"), (2, "torchrun")]
)
def test_the_same_on_several_ranks(ranks, launcher):
    assert "all scenarios passed" in launch("-m", "tests.trainer.scenarios", ranks=ranks, launcher=launcher, cwd=ROOT)


def linear_trainer(**options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(options.pop("dropout", 0)))
    return Trainer(model, lambda model, x: model(x).square().mean(), **options)


@pytest.mark.parametrize(("size", "cause"), [(1e6, "loss itself is not finite"), (3e3, "even at loss scale 1")])
def test_endless_overflow_stops_and_says_why(size, cause):
    trainer = linear_trainer()
    with pytest.raises(DivergedError, match=f"50 updates in a row.*{cause}"):
        for _ in range(51):
            trainer.step([torch.full((2, 4), size)])
    assert trainer.updates == 0 and trainer.buffers.values.isfinite().all()


def test_the_mean_over_micro_batches_is_one_big_batch():
    x = torch.arange(24.0).view(6, 4) / 10
    whole, split = (linear_trainer(precision="fp32", optimizer=optim.SGD(0.1, max_grad_norm=None)) for _ in range(2))
    assert split.step([*x.split(2), None]).loss == pytest.approx(whole.step([x]).loss)
    torch.testing.assert_close(split.buffers.values, whole.buffers.values)


def test_a_state_dict_resumes_exactly_with_dropout():
    x, unbroken, resumed = torch.ones(5, 4), linear_trainer(dropout=0.5), linear_trainer(dropout=0.5)
    for _ in range(6):
        unbroken.step([x, x])
    resumed.load_state_dict(copy.deepcopy(unbroken.state_dict()))
    torch.rand(3)
    assert [resumed.step([x, x]) for _ in range(3)] == [unbroken.step([x, x]) for _ in range(3)]


def test_dropout_differs_by_step_micro_batch_and_seed_and_leaves_the_callers_generator_alone():
    draws, before = [], torch.manual_seed(5).get_state()

    def loss_fn(model, _):
        draws.append(torch.rand(()).item())
        return model.weight.sum()

    for seed in (0, 1):
        trainer = Trainer(torch.nn.LayerNorm(2), loss_fn, seed=seed)
        for _ in range(2):
            trainer.step([0, 0])
    assert len(set(draws)) == 8 and torch.equal(torch.get_rng_state(), before)


def test_a_callers_zero_grad_does_not_stop_training():
    plain, zeroing = linear_trainer(precision="fp32"), linear_trainer(precision="fp32")
    for _ in range(2):
        zeroing.model.zero_grad()
        assert zeroing.step([torch.ones(2, 4)]) == plain.step([torch.ones(2, 4)])


def test_a_scale_that_changes_within_a_step_is_refused():
    trainer = linear_trainer()
    trainer.accumulate(torch.ones(2, 4), loss_scale=8)
    with pytest.raises(ValueError, match="within one step"):
        trainer.accumulate(torch.ones(2, 4), loss_scale=4)
