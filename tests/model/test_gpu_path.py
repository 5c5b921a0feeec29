"""The GPU's path without its kernels, as far as a CPU can run it."""

import pytest
import torch

from pretrain import Trainer
from pretrain.model import Ops, choose_ops
from pretrain.parallel import Group
from tests.gpu.simulated.attention import flash_operators
from tests.helpers import masked_lm_engine, random_batch, weigh
from tests.model.test_parity import FAMILIES, LENGTHS, WORDS, gradients, make_model


@pytest.fixture
def flash_calls():
    with flash_operators() as calls:
        yield calls


def under_autocast(model, ops, batch):
    engine = masked_lm_engine(model, "fp32", ops)
    engine.objective.forward_context = lambda: torch.autocast("cpu", torch.bfloat16)
    model.zero_grad()
    loss = engine.backward(weigh([batch], Group())[0], 1.0).sum().item()
    return loss, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("flash", [True, False])
def test_autocast_and_the_flash_call_match_the_reference(flash, flash_calls):
    model, batch = make_model(), random_batch([40, 7, 1, 33], WORDS)
    expected_loss, expected = gradients(model, Ops(), batch)
    expected = torch.cat([gradient.flatten() for gradient in expected.values()])
    loss, ours = under_autocast(model, Ops(torch.bfloat16, flash=flash), batch)
    assert loss == pytest.approx(expected_loss, abs=0.03) and (ours - expected).norm() / expected.norm() < 0.06
    assert [queries for queries, _ in flash_calls] == [81, 81, len(batch.labels) + 4] * flash


def test_flash_gets_the_dropout_rate_in_training_only(flash_calls):
    model, batch = make_model(dropout=0.25), random_batch([9], WORDS)
    for training in (True, False):
        under_autocast(model.train(training), Ops(torch.bfloat16, flash=True), batch)
    assert [rate for _, rate in flash_calls] == [0.25] * 3 + [0] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_micro_batch_never_waits_for_the_gpu(family):
    model = make_model(family, dropout=0.1).cuda()
    engine = masked_lm_engine(model, "fp16", choose_ops(model.config, torch.device("cuda", 0), torch.float16))
    trainer, (batch,) = Trainer(model, engine), weigh([random_batch(LENGTHS, WORDS, pairs=family == "bert")], Group())
    trainer.step([batch])
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.accumulate(batch, last=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < trainer.update().loss < 20
