"""The legacy and the experimental API give the same numbers, bit for bit."""

import math

import pytest
import torch

from pretrain.compat import amp, optim, ort_trainer
from tests.compat.programs import (
    BERT_DESCRIPTION,
    BERT_INPUTS,
    DEVICE,
    LanguageModel,
    assert_same,
    bert_batch,
    experimental,
    flat_state,
    legacy,
    needs_runtime,
    next_word_loss,
    no_decay_for_norms,
    old_bert,
    seed_all,
    toy_bert,
    window,
)

STEPS, RATE = 6, 0.01
DETERMINISTIC = {"deterministic_compute": True}


class Shrinking(amp.LossScaler):
    def update(self, train_step_info):
        self.loss_scale *= 0.9


class LegacyShrinking:
    loss_scale_ = 65536.0

    def update_loss_scale(self, is_all_finite):
        self.loss_scale_ *= 0.9


SCALERS = {
    "default": lambda: (None, ort_trainer.LossScaler("scale", True)),
    "dynamic": lambda: (amp.DynamicLossScaler(True, 2.0**20, 2), ort_trainer.LossScaler("scale", True, 2.0**20, 2)),
    "custom": lambda: (Shrinking(65536), LegacyShrinking()),
}
# A scheduler, and the share of the rate at a given share of the steps after warmup.
SCHEDULERS = {
    "constant": (optim.ConstantWarmupLRScheduler, lambda p: 1),
    "linear": (optim.LinearWarmupLRScheduler, lambda p: 1 - p),
    "cosine": (optim.CosineWarmupLRScheduler, lambda p: (1 + math.cos(math.pi * p)) / 2),
    "poly": (lambda steps, warmup: optim.PolyWarmupLRScheduler(steps, 0.0, 2.0, warmup), lambda p: (1 - p) ** 2),
}


def program(kind):
    """A model, its description, its loss function and a step's inputs."""
    if kind == "graph":
        return toy_bert()[1], BERT_DESCRIPTION, None, bert_batch
    seed_all(321)
    model, columns = LanguageModel(60, 16), torch.randint(60, (50, 20), device=DEVICE)
    return model, model.description, next_word_loss, lambda step: window(columns, step)


@pytest.mark.parametrize("kind", ["module", pytest.param("graph", marks=needs_runtime)])
@pytest.mark.parametrize(
    ("scaler", "scheduler", "config"),
    [(scaler, None, optim.LambConfig) for scaler in SCALERS]
    + [("default", scheduler, optim.AdamConfig) for scheduler in SCHEDULERS]
    + [(None, "linear", optim.AdamConfig)],
)
def test_losses_predictions_and_weights_agree(kind, scaler, scheduler, config):
    new_scaler, old_scaler = SCALERS[scaler]() if scaler else (None, None)
    make, share = SCHEDULERS.get(scheduler, (None, None))

    def schedule(step):
        return RATE * (step / 2 if step < 2 else share((step - 2) / 8))

    model, description, loss_fn, batch = program(kind)
    new = experimental(
        model,
        description,
        config(lr=RATE),
        loss_fn,
        lr_scheduler=make and make(10, warmup=0.2),
        mixed_precision={"enabled": bool(scaler), "loss_scaler": new_scaler},
        debug=DETERMINISTIC,
    )
    new_outputs = [new.train_step(*batch(step)) for step in range(STEPS)]
    old = legacy(
        model,
        description,
        config().name,
        loss_fn,
        get_lr_this_step=schedule if scheduler else None,
        use_mixed_precision=bool(scaler),
        loss_scaler=old_scaler,
        _use_deterministic_compute=True,
    )
    rate = [] if scheduler else [torch.tensor([RATE], dtype=torch.float64)]
    old_outputs = [old.train_step(*batch(step), *rate) for step in range(STEPS)]

    assert_same(new_outputs, old_outputs)
    assert_same(flat_state(new), flat_state(old))
    assert old.global_step_ == new._train_step_info.optimization_step >= 2
    assert new_outputs[0][1].dtype == (torch.float16 if scaler else torch.float32)
    if scaler:
        assert new.options.mixed_precision.loss_scaler.loss_scale == old_scaler.loss_scale_
    if scaler == "dynamic":
        assert old.global_step_ < STEPS  # this scale starts too high
    if scaler == "custom":
        assert old_scaler.loss_scale_ == pytest.approx(65536 * 0.9**STEPS)


def bert_rate(step):
    return 0.01 * math.sqrt(1 - step / 100)


class BertSchedule(optim.lr_scheduler._LRScheduler):
    def get_lr(self, train_step_info):
        return [bert_rate(train_step_info.optimization_step)]


@pytest.fixture(scope="module")
def bert():
    seed_all(42)
    return old_bert(5).eval()


def call(step, batch, split, **extra):
    """The first `split` inputs by position, or all as a list for None, and the rest by keyword."""
    if split is None:
        return step([*batch, *extra.values()])
    return step(*batch[:split], **dict(list(zip(BERT_INPUTS, batch, strict=True))[split:]), **extra)


@pytest.mark.parametrize(("fp16", "accumulation"), [(True, 1), (True, 8), (False, 1)])
def test_bert_for_pretraining_however_its_arguments_arrive(bert, fp16, accumulation):
    calls = max(3, accumulation)
    decays = [{"params": [name], **no_decay_for_norms(name)} for name, _ in bert.named_parameters()]
    new = experimental(
        bert,
        BERT_DESCRIPTION,
        optim.LambConfig(decays),
        lr_scheduler=BertSchedule(),
        mixed_precision={"enabled": fp16},
        batch={"gradient_accumulation_steps": accumulation},
        distributed={"allreduce_post_accumulation": True},
        debug=DETERMINISTIC,
    )
    last = bert_batch(calls - 1)
    untrained = call(new.eval_step, last, 2)
    for step in range(calls):
        call(new.train_step, bert_batch(step), 2)
    expected = call(new.eval_step, last, 2)
    assert expected[0] != untrained[0]

    for own_rate, own_scaler, split in ((True, True, 2), (False, True, 0), (True, False, None), (False, False, 2)):
        scaler = ort_trainer.LossScaler("loss_scale_input_name", True)
        old = legacy(
            bert,
            BERT_DESCRIPTION,
            "LambOptimizer",
            attributes=no_decay_for_norms,
            gradient_accumulation_steps=accumulation,
            use_mixed_precision=fp16,
            allreduce_post_accumulation=own_rate,
            get_lr_this_step=bert_rate if own_rate else None,
            loss_scaler=scaler if own_scaler else None,
            _use_deterministic_compute=True,
        )
        for step in range(calls):
            extra = {}
            if not own_rate:
                extra["Learning_Rate"] = torch.tensor([bert_rate(old.global_step_)], dtype=torch.float64)
            if fp16 and not own_scaler:
                extra[old.loss_scale_input_name] = torch.tensor([scaler.loss_scale_])
            for all_finite in call(old, bert_batch(step), split, **extra)[3:]:
                scaler.update_loss_scale(all_finite)
        old.eval()
        assert_same(call(old, last, split), expected)


def test_todays_bert_for_pretraining_needs_only_its_own_input_names(bert):
    from transformers import BertForPreTraining

    stock, batch = BertForPreTraining(bert.config).eval(), bert_batch(0)
    inputs = [(name.replace("masked_lm_", ""), shape) for name, shape in BERT_DESCRIPTION["inputs"]]
    trainer = experimental(stock, BERT_DESCRIPTION | {"inputs": inputs}, optim.AdamConfig())
    expected = stock.to(DEVICE)(**{name: tensor for (name, _), tensor in zip(inputs, batch, strict=True)})
    torch.testing.assert_close(trainer.eval_step(*batch), list(expected.values()))
    trainer.train_step(*batch)
    stock.load_state_dict(trainer.state_dict(pytorch_format=True))  # tied weights are there under both names
