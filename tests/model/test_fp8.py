import numpy as np
import pytest
import torch

from pretrain.errors import UserError
from pretrain.model import Ops, build_model, choose_ops, parse_config
from pretrain.model.init.weight_init import init_as_published
from pretrain.model.ops import fp8
from pretrain.parallel import Group
from tests.helpers import DEVICES, SMALL_MODEL, cli, masked_lm_engine, metrics, random_batch, weigh, weights


def rounded(matrix, mantissa_bits, largest, least_exponent):
    """To the nearest number of such a format, by its definition."""
    scale = np.float32(np.abs(matrix).max()) / np.float32(largest)
    values = (matrix / scale).astype(np.float64)
    unit = 2.0 ** (np.maximum(np.floor(np.log2(np.abs(values))), least_exponent) - mantissa_bits)
    return np.rint(values / unit) * unit * scale


@pytest.mark.parametrize("device", DEVICES)
def test_the_three_products_are_those_of_rounded_operands(device):
    torch.manual_seed(0)
    layer, x, d = torch.nn.Linear(32, 48, bias=False), torch.randn(37, 32) ** 3, 1e-6 * torch.randn(37, 48).bfloat16()
    x8, w8 = (rounded(each.detach().numpy(), 3, 448, -6) for each in (x, layer.weight))
    d8, x = rounded(d.float().numpy(), 2, 57344, -14), x.to(device).requires_grad_()
    out = fp8.with_fp8(Ops()).linear(x, layer.to(device))
    out.backward(d.to(out))
    for ours, right, error in ((out, x8 @ w8.T, 4e-3), (x.grad, d8 @ w8, 4e-3), (layer.weight.grad, d8.T @ x8, 5e-4)):
        assert np.abs(ours.detach().float().cpu().numpy() - right).max() < error * np.abs(right).max()


def test_torchs_own_fp8_product_agrees_with_the_emulation():
    a, b = (
        fp8.Scaled.of(torch.randn(21, 32), torch.float8_e5m2),
        fp8.Scaled.of(torch.randn(21, 48), torch.float8_e4m3fn),
    )
    a8, b8 = a._replace(values=a.values.to(torch.float8_e5m2)), b._replace(values=b.values.to(torch.float8_e4m3fn))
    torch.testing.assert_close(fp8.on_tensor_cores(a8.t(), b8, torch.float32), fp8.emulated(a.t(), b, torch.float32))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernels", ["1", "0"])
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_models_gradient_is_near_that_of_bf16(family, kernels, device, monkeypatch):
    monkeypatch.setenv("PRETRAIN_KERNELS", kernels)
    config = parse_config({"model_type": family, **SMALL_MODEL, "vocab_size": 100, "pad_token_id": 0})
    init_as_published(model := build_model(config), 0)
    ops, gradients = choose_ops(config, model.to(device).eval().decoder[0].device, torch.bfloat16), []
    [batch] = weigh([random_batch([20, 7, 30], 100, pairs=family == "bert")], Group())
    for each in (ops, fp8.with_fp8(ops)):
        model.zero_grad()
        masked_lm_engine(model, "bf16", each).backward(batch, 1.0)
        gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if p.ndim == 2})
    errors = [float((gradients[1][name] - right).norm() / right.norm()) for name, right in gradients[0].items()]
    assert 0.02 < max(errors) < 0.25


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_learns_and_resumes_to_the_same_bits(small, tmp_path, device):
    flags = [*small, "--precision=fp8", "--max-steps=12", "--device", device, "--deterministic", "--output-dir"]
    cli(*flags, whole := tmp_path / "whole")
    cli(*flags, broken := tmp_path / "broken", "--stop-at-step=5")
    cli(*flags, broken)
    cli(*flags, wide := tmp_path / "bf16", "--precision=bf16")
    assert weights(broken) == weights(whole) != weights(wide)
    assert metrics(whole, "mlm_loss") == pytest.approx(metrics(wide, "mlm_loss"), abs=0.02)


def test_it_is_refused_where_it_would_do_nothing(small, tmp_path):
    with pytest.raises(UserError, match="fp8 needs a model on the fast path, and --engine torch"):
        cli(*small, "--precision=fp8", "--engine=onnxruntime", "--output-dir", tmp_path)
