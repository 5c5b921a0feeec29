"""The Triton kernels against torch: on a GPU, or else in Triton's interpreter."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pretrain.data.sampling.padding import padded_for_graphs
from pretrain.model import Ops
from pretrain.model.inputs import Layout
from pretrain.model.ops_choice import tried_gpu_ops
from tests.helpers import ROOT, launch, random_batch
from tests.kernels.interpreter import gpu_ops
from tests.model.test_parity import FAMILIES, WORDS, gradients, make_model

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
pytestmark = [pytest.mark.gpu] * (DEVICE.type == "cuda")
SLOW = pytest.mark.long  # in the interpreter; `-m gpu` includes them


@pytest.fixture
def ops():
    pytest.importorskip("triton")
    with gpu_ops() as ops:
        yield ops


def assert_near(ours, expected, share=5e-3):
    assert (ours.float() - expected).norm() <= share * expected.norm()


def with_kernels(model, ops, batch, scale):
    return gradients(
        model.to(DEVICE), ops, batch, "fp16" if DEVICE.type == "cuda" else "fp32", scale, padded_for_graphs
    )


@pytest.mark.parametrize("family", ["bert", pytest.param("modernbert", marks=SLOW)])
def test_every_gradient_is_that_of_plain_torch_with_filler_too(ops, family):
    model = make_model(family, num_hidden_layers=2, num_attention_heads=2, hidden_size=48)
    batch = random_batch([70 if DEVICE.type == "cuda" else 18, 1, 5], WORDS, pairs=family == "bert")
    expected_loss, expected = gradients(model, Ops(), batch)
    loss, ours = with_kernels(model, ops, batch, 1024)
    assert loss == pytest.approx(expected_loss, abs=5e-3) and ours.keys() == expected.keys()
    for name in ours:
        if not name.endswith("key.bias"):  # which is zero but for rounding
            assert_near(ours[name], expected[name], 0.02)


def test_logits_in_chunks_and_a_frozen_table(ops):
    torch.manual_seed(0)
    ops.logit_rows, labels = 16, torch.randint(5000, (37,), device=DEVICE)
    x, weight, bias = (torch.randn(*shape, device=DEVICE).requires_grad_() for shape in [(37, 16), (5000, 16), (5000,)])
    expected = F.cross_entropy(F.linear(x, weight, bias), labels, reduction="sum")
    wanted = torch.autograd.grad(3 * expected, [x, bias, weight])
    with torch.no_grad():
        ops.cross_entropy_and_gradients(x.half(), frozen := weight.detach(), bias, labels, 3.0)
        results = ops.cross_entropy_and_gradients(x.half(), weight, bias, labels, 3.0)
    for ours, right in zip([*results, weight.grad], [expected, *wanted], strict=True):
        assert_near(ours, right)
    assert frozen.grad is None


def test_no_kernel_hides_an_overflow(ops):
    model, batch = make_model(num_hidden_layers=1), random_batch([6, 3], WORDS, rate=0.5)
    loss, slopes = with_kernels(model, ops, batch, 2.0**30)
    assert loss < 20 and not slopes["bert.embeddings.position_embeddings.weight"].isfinite().all()


@pytest.mark.parametrize(("queries", "window"), [([100, 128], None), ([100, 128], 5), ([3, 70], None)])
def test_attention_drops_the_same_shares_forward_and_backward(ops, queries, window):
    """Values that are rows of the identity show the mask, with which torch then does the same work."""
    offsets = [np.cumsum([0, *counts]) for counts in (queries, [100, 128])]
    torch.manual_seed(0)
    q, k, v, d = (torch.randn(offsets[side][-1], 256, device=DEVICE).half() for side in (0, 1, 1, 0))
    eye = torch.eye(128, device=DEVICE).half().repeat(1, 2)

    def attend(q, k, v):
        torch.manual_seed(1)
        return ops.attend([q, torch.cat([k, v], 1)], Layout(*offsets, DEVICE), 2, 0.25, window)

    kept = attend(q * 0, k, torch.cat([eye[:100], eye])).unflatten(1, (2, -1)) > 0
    inputs, outs, shares = [x.requires_grad_() for x in (q, k, v)], [], []
    for rows, keys in zip(*(itertools.starmap(slice, itertools.pairwise(each)) for each in offsets), strict=True):
        a, b, c = (x.float().unflatten(1, (2, -1)) for x in (q[rows], k[keys], v[keys]))
        seen = ((torch.arange(len(a))[:, None, None] - torch.arange(len(b))).abs() <= (window or 128)).to(DEVICE)
        scores = torch.einsum("qhd,khd->qhk", a, b).masked_fill(~seen, -torch.inf) / 128**0.5
        outs.append(torch.einsum("qhk,khd->qhd", scores.softmax(2) * kept[rows, :, : len(b)] / 0.75, c).flatten(1))
        shares.append(kept[rows, :, : len(b)].masked_select(seen))
    assert torch.cat(shares).float().mean().item() == pytest.approx(0.75, abs=0.025)
    ours, expected = ([out, *torch.autograd.grad(out, inputs, d)] for out in (attend(*inputs), torch.cat(outs)))
    for one, other in zip(ours, expected, strict=True):
        assert_near(one, other.float())


@SLOW
def test_the_norm_drops_without_pattern_and_the_same_both_ways(ops):
    torch.manual_seed(0)
    norm, x = torch.nn.LayerNorm(1000).to(DEVICE), torch.ones(200, 1000, device=DEVICE, requires_grad=True)
    (out, first), (_, second) = (ops.add_norm(x, norm, torch.zeros_like(x), 0.1) for _ in range(2))
    (0 * out.sum() + (first * torch.ones_like(first)).sum()).backward()
    assert torch.equal(x.grad, first) and first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    dropped, error = (first == 0).float(), first.numel() ** -0.5
    assert dropped.mean().item() == pytest.approx(0.1, abs=4 * 0.3 * error)
    assert dropped.mean(0).std().item() == pytest.approx(0.3 / 200**0.5, rel=0.15)
    assert dropped.mean(1).std().item() == pytest.approx(0.3 / 1000**0.5, rel=0.2)
    for other in (second, first.roll(1, 0), *(first.roll(shift, 1) for shift in (1, 2, 16, 64))):
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < 4 * error


@SLOW
@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_that_fail_their_trial_are_not_used(ops, family, monkeypatch):
    config = make_model(family, 0.3, hidden_size=32, num_attention_heads=1, max_position_embeddings=60).config
    assert type(tried_gpu_ops(config, DEVICE, torch.float16)) is type(ops)
    attend = type(ops).attend
    # These go wrong only with dropout, and only on short sequences.
    monkeypatch.setattr(type(ops), "attend", lambda *given: (1 + given[4]) * attend(*given))
    assert "a wrong gradient" in tried_gpu_ops(config, DEVICE, torch.float16)
    monkeypatch.setattr(type(ops), "attend", lambda *given: (1 + (given[2].longest[1] < 10)) * attend(*given))
    assert "a wrong gradient" in tried_gpu_ops(config, DEVICE, torch.float16)
    monkeypatch.setattr(type(ops), "attend", lambda *_: open("/no/compiler").close())
    assert "FileNotFoundError" in tried_gpu_ops(config, DEVICE, torch.float16)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="with a GPU, tests/gpu/test_ranks.py does this on NCCL")
def test_two_ranks_with_overlap_a_16_bit_wire_and_zero(ops):
    output = launch("-m", "tests.kernels.interpreter", ranks=2, cwd=ROOT, env={"PRETRAIN_CPU_BACKEND": "gloo"})
    assert "passed over gloo" in output
