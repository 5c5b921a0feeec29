"""The C kernels against torch, for each width of vector that this CPU can run."""

import logging
import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pretrain import kernels
from pretrain.kernels import Kernels, build
from pretrain.model import Ops
from pretrain.model.cpu_ops import CpuOps
from tests.helpers import random_batch
from tests.model.test_parity import LENGTHS, WORDS, gradients, make_model


@pytest.fixture(scope="module", params=[None, "-mavx2 -mfma", "-msse2"])
def library(request):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    if request.param and " avx2 " not in build.processor():
        pytest.skip("needs an x86 CPU with AVX2")
    library = Kernels(build.compiled(request.param))
    library.own_products = True
    return library


@pytest.fixture
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


sizes = st.one_of(st.integers(1, 70), st.integers(250, 530))


@given(
    sizes, sizes, sizes, st.booleans(), st.booleans(), st.booleans(), st.sampled_from([torch.float32, torch.float16])
)
def test_products(library, m, n, k, turn_a, turn_b, add, dtype):
    torch.manual_seed(0)
    a = torch.randn(k, m).t() if turn_a else torch.randn(m, k)
    b = torch.randn(n, k).t() if turn_b else torch.randn(k, n)
    bias, old = (None, torch.randn(m, n)) if add else (torch.randn(n), None)
    product = a.to(dtype).double() @ b.to(dtype).double() + (0 if add else bias)
    out = library.matmul(a, b, dtype, bias, old.clone() if add else None)
    torch.testing.assert_close(out - old if add else out, product.float(), atol=2e-4, rtol=torch.finfo(dtype).eps)
    assert add or torch.equal(out, out.to(dtype).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_is_torchs_to_the_bit(library, dtype):
    bits = torch.randint(-(2**31), 2**31, (1 << 20,), generator=torch.Generator().manual_seed(0)).int()
    edges = torch.tensor([0, 65504, 65519.9, 65520, 2.0**-24, 2.0**-25, 1.0001 * 2.0**-25, torch.inf, torch.nan])
    x = torch.cat([bits.view(torch.float32), (bits & -4096).view(torch.float32), edges, -edges])[None]
    torch.testing.assert_close(library.rounded(x, dtype), x.to(dtype).float(), atol=0, rtol=0, equal_nan=True)


def test_gelu_and_its_slope(library):
    x = torch.cat([torch.linspace(-12, 12, 10001), torch.tensor([-1e4, 1e4])]).double().requires_grad_()
    F.gelu(x).sum().backward()
    out, slope = x.detach().float(), torch.empty(len(x))
    library.call("gelu", out, slope, len(x))
    torch.testing.assert_close([out, slope], [F.gelu(x).float(), x.grad.float()], atol=1e-6, rtol=1e-6)


def test_dropout_has_its_rate_and_no_pattern(library):
    torch.manual_seed(0)
    first, second = (CpuOps(library).dropout(torch.ones(2000, 515), 0.1) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    dropped, error = (first == 0).float(), first.numel() ** -0.5
    assert dropped.mean() == pytest.approx(0.1, abs=4 * 0.3 * error)
    assert dropped.mean(0).std() == pytest.approx(0.3 / 2000**0.5, rel=0.15)
    assert dropped.mean(1).std() == pytest.approx(0.3 / 515**0.5, rel=0.15)
    for other in (second, first.roll(1, 0), *(first.roll(shift, 1) for shift in (1, 2, 16, 64))):
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < 4 * error


def test_a_whole_model_on_several_threads(library, three_threads):
    model, batch = make_model(), random_batch(LENGTHS, WORDS)
    ours = gradients(model, CpuOps(library), batch)
    torch.testing.assert_close(gradients(model, CpuOps(library), batch), ours, atol=0, rtol=0)
    torch.testing.assert_close(gradients(model, Ops(), batch), ours, atol=1e-5, rtol=0)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", ["attention.self.query.bias", "intermediate.dense.bias"])
def test_no_kernel_hides_an_overflow(library, name, value):
    model = make_model()
    model.bert.encoder.layer[0].get_parameter(name).data[5] = value
    loss, slopes = gradients(model, CpuOps(library), random_batch([20, 9], WORDS))
    assert not torch.tensor(loss).isfinite() and not all(slope.isfinite().all() for slope in slopes.values())


def test_without_a_compiler_there_is_a_warning_and_no_error(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    with caplog.at_level(logging.WARNING):
        assert kernels.load.__wrapped__() is None
    assert "no working C compiler" in caplog.text
