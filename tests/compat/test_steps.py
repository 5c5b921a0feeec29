"""Training and evaluating a module."""

import copy
import math
from collections import defaultdict

import pytest
import torch
from torch import nn

from pretrain.compat import ORTTrainer, amp, optim, set_seed
from pretrain.errors import UserError
from tests.compat.programs import (
    DEVICE,
    LanguageModel,
    Regression,
    assert_same,
    experimental,
    legacy,
    legacy_regression,
    losses,
    next_word_loss,
    regression,
    squared_error,
    window,
)
from tests.helpers import ROOT

AFTER = optim.AdamConfig.DecayMode.AFTER_WEIGHT_UPDATE
GROUPS = [
    {"params": ["first.bias", "second.bias", "absent"], "lambda_coef": 0.5, "beta": 0.5},
    {"params": ["second.bias"], "alpha": 0, "max_norm_clip": 0.01},
]


def by_the_formulas(config, windows, accumulation, clip):
    """The weights after some windows, in float64 and one tensor at a time."""
    model = Regression().double()
    moments = defaultdict(lambda: (0, 0))
    for t in range(1, windows + 1):
        model.zero_grad()
        for step in range((t - 1) * accumulation, t * accumulation):
            x, y = Regression.batch(step, size=2 + step % 3)
            (squared_error(model(x.double()), y) / accumulation).backward()
        norm = math.sqrt(sum(weight.grad.square().sum() for weight in model.parameters()))
        for name, weight in model.named_parameters():
            w, g = weight.data, weight.grad
            if config.name == "SGDOptimizer":
                w -= config.lr * g
                continue
            s = config.defaults | ([{}] + [group for group in config.params if name in group["params"]])[-1]
            g = g * min(1, s["max_norm_clip"] / norm) if clip else g
            m = s["alpha"] * moments[name][0] + (1 - s["alpha"]) * g
            v = s["beta"] * moments[name][1] + (1 - s["beta"]) * g * g
            moments[name] = m, v
            a, b = (1 - s[key] ** t if s["do_bias_correction"] else 1 for key in ("alpha", "beta"))
            d = m / a / ((v / b).sqrt() + s["epsilon"]) + s["lambda"] * w
            if config.name == "LambOptimizer":
                w -= config.lr * (w.norm() / d.norm()).clamp(s["ratio_min"], s["ratio_max"]) * d
            elif s["weight_decay_mode"] == AFTER:
                w -= config.lr * b**0.5 / a * m / (v.sqrt() + s["epsilon"])
                w *= 1 - config.lr * s["lambda"]
            else:
                w -= config.lr * d
    return {name: tensor.float() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize(
    "config",
    [
        optim.SGDConfig(lr=0.1),
        optim.AdamConfig(GROUPS, lr=0.05, lambda_coef=0.1, epsilon=1e-2),
        optim.AdamConfig(GROUPS, lr=0.05, lambda_coef=0.1, epsilon=1e-2, weight_decay_mode=AFTER),
        optim.AdamConfig(lr=0.01, do_bias_correction=False, max_norm_clip=0.1),
        optim.LambConfig(GROUPS, lr=0.05, lambda_coef=0.1, epsilon=1e-3),
        optim.LambConfig(lr=0.05, ratio_min=0.25, ratio_max=0.3, do_bias_correction=True),
    ],
)
def test_updates_follow_the_formulas_on_a_mean_of_micro_batch_means(config, clip):
    trainer = regression(config, batch={"gradient_accumulation_steps": 2}, utils={"grad_norm_clip": clip})
    for step in range(8):
        trainer.train_step(*Regression.batch(step, size=2 + step % 3))
    torch.testing.assert_close(trainer.state_dict(pytorch_format=True), by_the_formulas(config, 4, 2, clip))
    assert (trainer._train_step_info.step, trainer._train_step_info.optimization_step) == (8, 4)


def test_the_callers_module_and_generator_are_left_alone():
    model = Regression(dropout=0.5).eval()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    trainer = experimental(model, Regression.DESCRIPTION, optim.SGDConfig(lr=0.1), squared_error)
    with torch.no_grad():
        losses(trainer, range(2))
    assert_same(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not model.training
    assert not torch.equal(trainer.state_dict(True)["first.weight"], before["first.weight"])


def test_dropout_follows_set_seed_and_is_off_in_evaluation():
    def run(seed):
        set_seed(seed)
        trainer = regression(optim.SGDConfig(lr=0.0), dropout=0.5, debug={"deterministic_compute": True})
        return losses(trainer, [0, 0]), trainer.eval_step(*Regression.batch(0))[0].item()

    x, y = Regression.batch(0)
    (first, second), evaluated = run(1)
    assert first != second
    assert run(1)[0] == [first, second] != run(2)[0]
    assert evaluated == pytest.approx(squared_error(Regression()(x), y).item())
    assert not torch.are_deterministic_algorithms_enabled()


def test_arguments_by_position_list_and_keyword():
    trainer, (x, y) = regression(optim.SGDConfig(lr=0.0)), Regression.batch(0)
    for step in (trainer.train_step, trainer.eval_step):
        expected = step(x, y)
        assert not any(output.requires_grad for output in expected)
        for found in (step([x, y]), step(x, y=y), step(y=y, x=x, unrelated=1), step(x.numpy(), y.tolist())):
            assert_same(found, expected)
        for args, kwargs in (([x], {}), ([x, y, y], {}), ([x], {"x": x}), ([(x, y)], {}), ([x, y[:2]], {})):
            with pytest.raises(AssertionError):
                step(*args, **kwargs)
    assert trainer._train_step_info.step == 5
    assert trainer.model_desc.inputs[0] == ("x", ["batch", 6], torch.float32)
    assert [(entry.is_loss, entry.dtype) for entry in trainer.model_desc.outputs] == [(True, x.dtype), (False, x.dtype)]


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Regression()

    def forward(self, y, x):
        return {"loss": squared_error(prediction := self.inner(x), y), "prediction": prediction}


@pytest.mark.parametrize("own_loss", [False, True])
def test_fetches(own_loss):
    model, loss_fn = (OwnLoss(), None) if own_loss else (Regression(), nn.MSELoss())
    options = {"batch": {"gradient_accumulation_steps": 3}}
    trainer = experimental(model, Regression.DESCRIPTION, optim.SGDConfig(), loss_fn, **options)
    info, (x, y) = trainer._train_step_info, Regression.batch(0)
    loss, prediction = trainer.train_step(x, y)
    torch.testing.assert_close(prediction.cpu(), Regression()(x))
    info.fetches = ["prediction", "loss"]
    assert_same(trainer.train_step(x, y), [prediction, loss])
    assert_same(trainer.eval_step(x, y), [loss, prediction])
    assert info.optimization_step == 0
    info.fetches = ["prediction"]
    torch.testing.assert_close(trainer.eval_step(x[:3]), prediction[:3])
    with pytest.raises(RuntimeError, match="without the input x"):
        trainer.eval_step(y=y)
    for fetch, message in (("loss", "without the input y"), ("logits", "cannot fetch logits")):
        info.fetches = [fetch]
        with pytest.raises(RuntimeError, match=message):
            trainer.eval_step(x)


def test_frozen_weights_and_buffers_keep_their_values():
    trainer = regression(optim.LambConfig(lr=0.1, lambda_coef=0.1), utils={"frozen_weights": ["first.weight"]})
    losses(trainer, range(2))
    before, after = Regression().state_dict(), trainer.state_dict(pytorch_format=True)
    assert {name for name in before if torch.equal(before[name], after[name])} == {"first.weight", "shift"}
    assert "first.weight" not in trainer.state_dict()["optimizer"]


def test_faults_that_show_at_the_first_step():
    no_loss = Regression.DESCRIPTION | {"outputs": [("loss", [])]}
    cases = [
        (RuntimeError, "third", regression(optim.SGDConfig(), utils={"frozen_weights": ["third"]})),
        (ValueError, "not enabled", regression(optim.SGDConfig(), mixed_precision={"loss_scaler": amp.LossScaler(2)})),
        (
            AssertionError,
            "no output as the loss",
            experimental(Regression(), no_loss, optim.SGDConfig(), squared_error),
        ),
        (UserError, "rank 0 of 1", regression(optim.SGDConfig(), distributed={"world_size": 2})),
        (UserError, "tpu", regression(optim.SGDConfig(), device={"id": "tpu"})),
        (UserError, "gelu_recompute", regression(optim.SGDConfig(), graph_transformer={"gelu_recompute": True})),
    ]
    for kind, message, trainer in cases:
        with pytest.raises(kind, match=message):
            losses(trainer, [0])
    with pytest.raises(ValueError, match="ModelProto"):
        ORTTrainer("model.onnx", Regression.DESCRIPTION, optim.SGDConfig())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_says_so_once_and_trains():
    trainer = ORTTrainer(Regression(), Regression.DESCRIPTION, optim.SGDConfig(lr=0.1), squared_error)
    with pytest.warns(UserWarning, match="TRAINING ON THE CPU") as caught:
        first, second = losses(trainer, [0, 0])
    assert [warning.filename.endswith("programs.py") for warning in caught] == [True]
    assert second < first


def test_an_overflow_skips_the_update_and_holds_the_schedule():
    scheduler, scaler = optim.LinearWarmupLRScheduler(10, 0.0), amp.DynamicLossScaler(loss_scale=2.0**24)
    trainer = regression(
        optim.AdamConfig(lr=0.1),
        lr_scheduler=scheduler,
        mixed_precision={"enabled": True, "loss_scaler": scaler},
        batch={"gradient_accumulation_steps": 2},
    )
    info, batch = trainer._train_step_info, Regression.batch(0)
    loss, prediction = trainer.eval_step(*batch)
    assert (loss.dtype, prediction.dtype) == (torch.float32, torch.float16)
    fresh = trainer.state_dict()
    assert losses(trainer, [0] * 4) == [pytest.approx(loss.item())] * 4
    assert (info.all_finite, info.optimization_step, scaler.loss_scale) == (False, 0, 2**22)
    assert scheduler.get_last_lr() == [0.1]
    for section in ("model", "optimizer"):
        assert_same(trainer.state_dict()[section], fresh[section])
    assert losses(trainer, [0] * 24)[-1] < loss
    assert info.all_finite


def test_legacy_learning_rate_and_scale_come_with_the_batch():
    trainer = legacy_regression("SGDOptimizer", use_mixed_precision=True, gradient_accumulation_steps=2)
    batch, rate = Regression.batch(0), torch.tensor([0.1])
    assert len(trainer(*batch, rate, torch.tensor([2.0**30]))) == 2
    assert trainer(*batch, rate, torch.tensor([2.0**30]))[2].tolist() == [False]
    named = {"Learning_Rate": rate, trainer.loss_scale_input_name: torch.tensor([128.0])}
    before, _ = trainer(*batch, **named)
    assert trainer(*batch, **named)[2].tolist() == [True]
    assert (trainer.current_step, trainer.global_step_) == (4, 1)
    with pytest.raises(AssertionError, match="default_loss_scale_input_name"):
        trainer(*batch, rate)
    trainer.eval()
    plain = regression(optim.SGDConfig(lr=0.1))
    assert losses(plain, [0, 0]) == pytest.approx([before.item(), trainer(*batch, fetches=["loss"]).item()], rel=2e-3)


def test_legacy_schedule_starts_at_global_step_and_unmatched_inputs_go_by_position():
    asked = []
    description = {"inputs": [("image", []), ("label", [])], "outputs": [("loss", [1]), ("prediction", [])]}
    options = {"global_step": 7, "gradient_accumulation_steps": 2, "get_lr_this_step": lambda n: asked.append(n) or 0.1}
    losses(legacy(Regression(), description, "SGDOptimizer", squared_error, **options), range(4))
    assert asked == [7, 7, 8, 8]


def test_recomputing_layers_saves_memory_and_changes_no_number():
    def run(**options):
        torch.manual_seed(0)
        model, kept = LanguageModel(50, 16), []
        trainer = experimental(model, model.description, optim.SGDConfig(lr=1), next_word_loss, **options)
        columns = torch.randint(50, (40, 20), device=DEVICE)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            return [trainer.train_step(*window(columns, step))[0].item() for step in range(2)], sum(kept)

    plain, recomputed = run(), run(graph_transformer={"transformer_layer_recompute": True})
    assert recomputed[0] == pytest.approx(plain[0], rel=1e-6)
    assert recomputed[1] < plain[1] / 2


def test_the_program_in_the_docs_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec((ROOT / "docs/orttrainer.md").read_text().split("```python")[1].split("```")[0], names := {})
    assert names["loss"] < 0.9 * math.log(3)
    assert (tmp_path / "run.ortcp").exists()
