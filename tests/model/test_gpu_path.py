"""The GPU's path without its kernels, as far as a CPU can run it."""

import itertools

import pytest
import torch

from pretrain import Trainer
from pretrain.model import Ops, choose_ops
from pretrain.parallel import Group
from tests.helpers import masked_lm_engine, random_batch, weigh
from tests.model.test_parity import FAMILIES, LENGTHS, WORDS, gradients, make_model


@pytest.fixture
def flash_calls():
    """Gives torch's flash operators CPU bodies that check their arguments. Their autograd formula is the real one."""
    calls = []

    def attend(q, k, v, query_offsets, key_offsets):
        outs = []
        for queries, keys in zip(*(itertools.pairwise(x.tolist()) for x in (query_offsets, key_offsets)), strict=True):
            scores = torch.einsum("qhd,khd->hqk", q[slice(*queries)], k[slice(*keys)]) / q.shape[2] ** 0.5
            outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[slice(*keys)]))
        return torch.cat(outs)

    def forward(q, k, v, query_offsets, key_offsets, most_queries, most_keys, dropout, causal, debug, **options):
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16
        assert q.ndim == 3 and k.shape == v.shape and q.shape[1:] == k.shape[1:] and q.shape[2] % 8 == 0
        assert q.stride(2) == k.stride(2) == v.stride(2) == 1 and not (causal or debug or options)
        for offsets, x, most in ((query_offsets, q, most_queries), (key_offsets, k, most_keys)):
            assert offsets.dtype == torch.int32 and offsets.is_contiguous() and len(offsets) == len(query_offsets)
            assert (offsets[0], offsets[-1], offsets.diff().max()) == (0, len(x), most) and offsets.diff().min() > 0
        calls.append((len(q), dropout))
        with torch.autocast("cpu", enabled=False):
            out = attend(q.float(), k.float(), v.float(), query_offsets, key_offsets).to(q.dtype)
        return out, torch.zeros(q.shape[1], len(q)), *(torch.zeros(2) for _ in range(3))

    def backward(d, q, k, v, out, log_sums, query_offsets, key_offsets, *rest, **options):
        _, pull_back = torch.func.vjp(
            lambda *x: attend(*x, query_offsets, key_offsets), q.float(), k.float(), v.float()
        )
        return tuple(gradient.to(q.dtype) for gradient in pull_back(d.float()))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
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
