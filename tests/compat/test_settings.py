"""The objects that a program builds before its trainer."""

import math

import pytest
import torch

from pretrain import compat
from pretrain.compat import ORTTrainer, ORTTrainerOptions, TrainStepInfo, amp, optim, ort_trainer
from pretrain.compat.amp.loss_scaler import DynamicLossScaler
from pretrain.compat.optim.config import _OptimizerConfig
from pretrain.compat.optim.lr_scheduler import CosineWarmupLRScheduler, LinearWarmupLRScheduler
from pretrain.errors import UserError
from tests.compat.programs import Regression, legacy_regression, losses, regression, squared_error


def test_step_info_keeps_what_it_is_given():
    config = optim.LambConfig()
    given = {"all_finite": False, "fetches": ["a", "b"], "optimization_step": 123, "step": 456}
    assert vars(compat.orttrainer.TrainStepInfo(optimizer_config=config, **given)) == {
        "optimizer_config": config,
        **given,
    }
    TrainStepInfo(config).fetches.append("leak")
    assert list(vars(TrainStepInfo(config)).values()) == [config, True, [], 0, 0]


@pytest.mark.parametrize("bad", [-1, "Hello"])
@pytest.mark.parametrize("name", ["optimizer_config", "all_finite", "fetches", "optimization_step", "step"])
def test_step_info_refuses(name, bad):
    with pytest.raises(AssertionError, match=name):
        TrainStepInfo(**{"optimizer_config": optim.LambConfig(), name: bad})


def test_both_dynamic_scalers_climb_to_the_cap_and_fall_to_the_floor():
    new, old, info = DynamicLossScaler(), ort_trainer.LossScaler("scale", True), TrainStepInfo(optim.LambConfig())
    assert (new.loss_scale, new.up_scale_window, new.min_loss_scale, new.max_loss_scale) == (2**16, 2000, 1, 2**24)
    for count in range(1, 20_050):
        assert old.update_loss_scale(True) is None
        assert new.update(info) == old.loss_scale_ == 2 ** min(24, 16 + count // 2000)
        assert new._stable_steps_count == old.stable_steps_ == count % 2000
    info.all_finite = False
    for count in range(1, 29):
        old.update_loss_scale(False)
        assert new.update(info) == old.loss_scale_ == 2 ** max(0, 24 - count)
        assert new._stable_steps_count == old.stable_steps_ == 0
    new.reset(), old.reset()
    assert new.loss_scale == old.loss_scale_ == 2**16


def test_a_scaler_can_stand_still_and_refuses_a_bad_scale():
    scaler = DynamicLossScaler(automatic_update=False, loss_scale=8)
    assert scaler.update(TrainStepInfo(optim.SGDConfig(), all_finite=False)) == 8.0
    assert scaler.input_name is None
    with pytest.raises(AssertionError):
        scaler.loss_scale = 0
    with pytest.raises(NotImplementedError):
        amp.LossScaler(1).update(None)


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        (optim.ConstantWarmupLRScheduler(10, 0.25), {0: 0, 1: 0.4, 2: 0.8, 3: 1, 50: 1}),
        (LinearWarmupLRScheduler(10, 0.05), {0: 0, 1: 0.947368, 2: 0.842105, 11: 0}),
        (CosineWarmupLRScheduler(10, warmup=0.05), {0: 0, 1: 0.993181, 2: 0.939737, 10: 0}),
        (CosineWarmupLRScheduler(10, 1.0, 0.0), {5: 0, 10: 1}),
        (optim.PolyWarmupLRScheduler(10, 0.2, 2.0, 0.2), {1: 0.5, 2: 1, 6: 0.4, 10: 0.2, 11: 0.2}),
    ],
)
def test_schedulers(scheduler, rates):
    assert scheduler.get_last_lr() == []
    for step, rate in rates.items():
        scheduler._step(TrainStepInfo(optim.SGDConfig(lr=1), optimization_step=step))
        assert scheduler.get_last_lr() == [pytest.approx(rate, abs=1e-6)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: LinearWarmupLRScheduler(0),
        lambda: LinearWarmupLRScheduler(10, 1.0),
        lambda: CosineWarmupLRScheduler(10, cycles=0.0),
        lambda: optim.PolyWarmupLRScheduler(10, power=-1.0),
        lambda: optim.PolyWarmupLRScheduler(10, lr_end=1.0).get_lr(TrainStepInfo(optim.SGDConfig())),
        lambda: optim.SGDConfig([{"params": ["w"], "lr": 1.0}]),
        lambda: optim.AdamConfig(lr=-1),
        lambda: optim.AdamConfig(lambda_coef=-0.1),
        lambda: optim.AdamConfig(max_norm_clip=0),
        lambda: optim.AdamConfig(max_norm_clip=-1.0),
        lambda: optim.AdamConfig(do_bias_correction=1),
        lambda: optim.AdamConfig(weight_decay_mode=1),
        lambda: optim.LambConfig(ratio_max=1),
        lambda: optim.LambConfig([{"params": ["w"]}]),
        lambda: optim.LambConfig([{"params": "w", "alpha": 0.5}]),
        lambda: optim.LambConfig([{"params": ["w"], "lr": 0.5}]),
        lambda: optim.LambConfig([{"params": ["w"], "momentum": 0.5}]),
        lambda: _OptimizerConfig("Other", [], {"lr": 1}),
        lambda: _OptimizerConfig("SGDOptimizer", [], {}),
        lambda: ORTTrainer(None, Regression.DESCRIPTION, optim.SGDConfig()),
        lambda: ORTTrainer(Regression(), [], optim.SGDConfig()),
        lambda: ORTTrainer(Regression(), Regression.DESCRIPTION, "Adam"),
        lambda: ORTTrainer(Regression(), Regression.DESCRIPTION, optim.SGDConfig(), options={}),
        lambda: ORTTrainer(Regression(), Regression.DESCRIPTION, optim.SGDConfig(), lambda one: one),
    ],
)
def test_bad_arguments_raise_assertion_errors(make):
    with pytest.raises(AssertionError):
        make()


def test_config_defaults():
    shared = {"lr": 0.001, "alpha": 0.9, "beta": 0.999, "lambda": 0.0, "max_norm_clip": 1.0}
    adam, lamb = optim.AdamConfig(), optim.LambConfig()
    assert adam.defaults == {**shared, "epsilon": 1e-8, "do_bias_correction": True, "weight_decay_mode": 0}
    bounds = {"ratio_min": -math.inf, "ratio_max": math.inf}
    assert lamb.defaults == {**shared, **bounds, "epsilon": 1e-6, "do_bias_correction": False}
    assert (adam.name, adam.lambda_coef, lamb.name, lamb.params) == ("AdamOptimizer", 0, "LambOptimizer", [])


def test_groups_are_filled_with_the_defaults():
    groups = [{"params": ["w"], "lambda_coef": 0.5, "lambda": 0.1}]
    config = optim.AdamConfig(groups, lr=0.2, alpha=0.3)
    assert config.params == [{**config.defaults, "params": ["w"], "lambda": 0.5}]
    assert (config.params[0]["lr"], config.params[0]["alpha"]) == (0.2, 0.3)
    assert optim.LambConfig(groups).params[0]["epsilon"] == 1e-6


def test_options_have_dotted_access_and_do_not_share_defaults():
    options = ORTTrainerOptions({"distributed": {"world_size": 4}, "_internal_use": {"onnx_opset_version": 12}})
    assert (options.distributed.data_parallel_size, options._internal_use.onnx_opset_version) == (4, 12)
    options.utils.frozen_weights.append("w")
    fresh = ORTTrainerOptions()
    assert (fresh.utils.frozen_weights, fresh.device.id, fresh.distributed.data_parallel_size) == ([], "cuda", 1)
    assert fresh._validated_opts["mixed_precision"] == {"enabled": False, "loss_scaler": None}


def nest(path, value):
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("surprise", 1),
        ("batch.gradient_accumulation_steps", 0),
        ("batch.gradient_accumulation_steps", "2"),
        ("device.id", 0),
        ("mixed_precision.enabled", 1),
        ("mixed_precision.loss_scaler", 1024.0),
        ("lr_scheduler", "linear"),
        ("session_options", "fast"),
        ("distributed.deepspeed_zero_optimization.stage", 2),
        ("_internal_use.onnx_opset_version", 11),
    ],
)
def test_bad_options_are_named(path, value):
    with pytest.raises(ValueError, match=path):
        ORTTrainerOptions(nest(path, value))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("distributed.enable_adasum", True),
        ("distributed.horizontal_parallel_size", 2),
        ("distributed.pipeline_parallel.pipeline_parallel_size", 2),
        ("distributed.pipeline_parallel.pipeline_cut_info_string", "1:2"),
        ("provider_options", {"CUDAExecutionProvider": {}}),
        ("graph_transformer.propagate_cast_ops_config.level", 2),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(path, value):
    with pytest.raises(UserError, match=path.removesuffix(".level").split(".")[-1]):
        regression(optim.SGDConfig(), mixed_precision={"enabled": True}, **nest(path, value))


def test_legacy_refusals():
    with pytest.raises(UserError, match="enable_adasum"):
        legacy_regression(enable_adasum=True)
    with pytest.raises(ValueError, match="Adagrad"):
        legacy_regression("Adagrad")
    for attributes in ({"alpha": "high"}, {"momentum": 0.9}):
        with pytest.raises(ValueError, match=next(iter(attributes))):
            losses(legacy_regression(attributes=lambda name, given=attributes: given), [0], 0.1)
    with pytest.warns(UserWarning, match="SGDOptimizer has no use for lambda"):
        losses(legacy_regression("SGDOptimizer", attributes=lambda name: {"lambda": 0.1}), [0], 0.1)


@pytest.mark.parametrize(
    "change",
    [
        {"inputs": []},
        {"inputs": [["x", []]]},
        {"inputs": [("x", (1,))]},
        {"inputs": [("x", [1.5])]},
        {"inputs": [("x", [], True)]},
        {"outputs": [("a", [], True), ("b", [], True)]},
        {"outputs": [("a", [], 1)]},
        {"extra": []},
    ],
)
def test_bad_descriptions(change):
    with pytest.raises(ValueError, match="model_desc"):
        ORTTrainer(Regression(), Regression.DESCRIPTION | change, optim.SGDConfig(), squared_error)


def test_generate_sample():
    ids = ort_trainer.generate_sample(ort_trainer.IODescription("ids", ["batch", 500], torch.int64, 3), "cuda")
    assert (ids.shape, ids.unique().tolist()) == ((1, 500), [0, 1, 2])
    assert ort_trainer.generate_sample(ort_trainer.IODescription("x", [2])).dtype == torch.float32
