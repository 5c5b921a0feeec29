import pytest
import torch
import transformers

from pretrain.optim import DynamicLossScaler, WarmupSchedule


@pytest.mark.parametrize(
    ("shape", "their_name", "ours", "theirs"),
    [
        ("constant", "constant_with_warmup", {}, {}),
        ("linear", "linear", {}, {}),
        ("cosine", "cosine", {}, {}),
        ("polynomial", "polynomial", {"power": 0.5, "end": 0.01}, {"power": 0.5, "lr_end": 0.01}),
    ],
)
@pytest.mark.parametrize("warmup", [0, 7])
def test_schedules_match_transformers(shape, their_name, ours, theirs, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    reference = transformers.get_scheduler(their_name, optimizer, warmup, 40, theirs)
    schedule = WarmupSchedule(shape, 0.3, 40, warmup, **ours)
    assert [schedule(s) for s in range(45)] == pytest.approx([0.3 * reference.lr_lambdas[0](s) for s in range(45)])


def test_a_warmup_need_not_be_whole_steps():
    assert [WarmupSchedule("linear", 1, 10, 0.5)(s) for s in range(3)] == pytest.approx([0, 0.947368, 0.842105])


def test_the_scale_doubles_after_a_quiet_window_and_halves_on_overflow_within_its_bounds():
    scaler, scales = DynamicLossScaler(4, window=2, minimum=2, maximum=8), []
    for finite in [True, False, True, True, True, True, True, True, False, False, False]:
        scaler.update(finite)
        scales.append(scaler.loss_scale)
    assert scales == [4, 2, 2, 4, 4, 8, 8, 8, 4, 2, 2]
