"""The C kernels against torch: for this CPU, for other widths of vector, and for ARM under an emulator."""

import contextlib
import copy
import functools
import logging
import platform
import shutil
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pretrain import kernels
from pretrain.kernels import Kernels
from pretrain.kernels.cpu import build
from pretrain.kernels.cpu.library import FORMATS
from pretrain.kernels.cpu.products import Bf16Products, OwnBf16Products, OwnProducts, Products, products_for
from pretrain.model import Ops, choose_ops, named_config
from pretrain.model.ops.cpu import CpuOps
from pretrain.model.ops.int16 import Int16Ops
from pretrain.optim import orthogonal
from tests.helpers import cli, metrics, random_batch, weights
from tests.kernels import arm
from tests.model.test_parity import FAMILIES, LENGTHS, WORDS, gradients, make_model

# -DLANES=16 has AVX-512's tiles and blocks, in portable code.
OTHERS = [pytest.param(each, marks=pytest.mark.long) for each in ("-mavx2 -mfma", "-mavx2 -mfma -DLANES=16", "arm")]


@pytest.fixture(scope="module", params=[None, "-msse2", *OTHERS])
def library(request, tmp_path_factory):
    if request.param == "arm":
        if not (shutil.which(arm.COMPILER) and shutil.which(arm.EMULATOR)):
            pytest.skip("needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
        library = arm.ArmKernels(tmp_path_factory.mktemp("arm"))
        request.addfinalizer(library.process.communicate)
    elif not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    elif request.param and " avx2 " not in build.processor():
        pytest.skip("needs an x86 CPU with AVX2")
    else:
        library = Kernels(request.param)
    return changed(library, own_products=True, is_intel=False, bf16_unit=False)


@pytest.fixture
def native():
    return kernels.load() or pytest.skip("needs a C compiler")


def changed(library, **choices):
    vars(library := copy.copy(library)).update(choices)
    return library


@contextlib.contextmanager
def three_threads_inside():
    torch.set_num_threads(3)
    try:
        yield
    finally:
        torch.set_num_threads(1)


@pytest.fixture
def three_threads():
    with three_threads_inside():
        yield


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
    products = OwnProducts(changed(library, lanes=0), dtype)  # which never hands a large one to torch
    out = products.add(old.clone(), a, b) if add else products.multiply(a, b, bias)
    torch.testing.assert_close(out - old if add else out, product.float(), atol=2e-4, rtol=torch.finfo(dtype).eps)
    assert add or torch.equal(out, out.to(dtype).float())


@given(
    sizes,
    sizes,
    st.one_of(sizes, st.integers(760, 1700)),
    *[st.booleans()] * 3,
    st.sampled_from(["bias", "wide", "add"]),
)
def test_products_on_pairs_of_bf16(library, m, n, k, turn_a, turn_b, is_weight, kind):
    """Where the CPU lacks the instruction, portable code stands in for it."""
    if isinstance(library, arm.ArmKernels):
        pytest.skip("only x86 uses them")
    torch.manual_seed(0)
    a = (torch.randn(k, m).t() if turn_a else torch.randn(m, k)).bfloat16()
    b = (torch.randn(n, k).t() if turn_b else torch.randn(k, n)).to(torch.float32 if is_weight else torch.bfloat16)
    products, bias, old = OwnBf16Products(library, torch.bfloat16), torch.randn(n), torch.randn(m, n)
    work = {
        "bias": lambda: products.multiply(a, b, bias),
        "wide": lambda: products.into(torch.full((m, n), torch.nan), a, b),
        "add": lambda: products.add(old.clone(), a, b),
    }[kind]
    expected = a.double() @ b.bfloat16().double() + {"bias": bias, "wide": 0, "add": old}[kind]
    torch.testing.assert_close((found := work()).double(), expected, atol=1e-3, rtol=2**-8 * (kind == "bias"))
    with three_threads_inside():
        assert torch.equal(work(), found)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_is_torchs_to_the_bit(library, dtype):
    bits = torch.randint(-(2**31), 2**31, (1 << 20,), generator=torch.Generator().manual_seed(0)).int()
    edges = torch.tensor([0, 65504, 65519.9, 65520, 2.0**-24, 2.0**-25, 1.0001 * 2.0**-25, torch.inf, torch.nan])
    x = torch.cat([bits.view(torch.float32), (bits & -4096).view(torch.float32), edges, -edges])[None]
    torch.testing.assert_close(Products(library, dtype).operand(x), x.to(dtype).float(), atol=0, rtol=0, equal_nan=True)


def test_gelu_and_its_slope(library):
    x = torch.cat([torch.linspace(-12, 12, 10001), torch.tensor([-1e4, 1e4])]).double().requires_grad_()
    F.gelu(x).sum().backward()
    out, slope = x.detach().float(), torch.empty(len(x))
    library.call("gelu", out, slope, None, 1, len(x))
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


@pytest.mark.parametrize("own_products", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_model_on_several_threads(library, three_threads, family, own_products):
    model, batch = make_model(family), random_batch(LENGTHS, WORDS, pairs=family == "bert")
    ops = CpuOps(changed(library, own_products=own_products))
    ours = gradients(model, ops, batch)
    torch.testing.assert_close(gradients(model, ops, batch), ours, atol=0, rtol=0)
    torch.testing.assert_close(gradients(model, Ops(), batch), ours, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("targets", "words", "width"), [(1, 5, 3), (77, 1000, 401), (320, 385, 50), (700, 577, 24)])
def test_the_word_loss_against_float64(library, three_threads, targets, words, width, dtype):
    """Logits lie far apart, so that whole blocks of words have next to no share of a softmax."""
    torch.manual_seed(0)
    x, table, bias = torch.randn(targets, width), torch.randn(words, width) / width**0.5, torch.randn(words)
    bias[200:] += 70
    labels, old = torch.randint(words, (targets,)), torch.randn(words, width)

    def ours():
        (weight := table.clone().requires_grad_()).grad = old.clone()
        with torch.no_grad():
            found = CpuOps(library, dtype).cross_entropy_and_gradients(x, weight, bias, labels, 0.5)
        return *found, weight.grad - old

    exact = [each.double().requires_grad_() for each in (x, bias, table)]
    loss = F.cross_entropy(exact[0] @ exact[2].t() + exact[1], labels, reduction="sum")
    on_three = ours()
    for found, expected in zip(on_three, (loss, *torch.autograd.grad(0.5 * loss, exact)), strict=True):
        assert (found - expected).norm() < (1e-5 if dtype == torch.float32 else 1e-2) * expected.norm()
    torch.set_num_threads(1)
    torch.testing.assert_close(ours(), on_three, atol=0, rtol=0)


METHODS = {
    "newton_schulz": (*orthogonal.QUINTIC, orthogonal.ROUNDS),
    "rational": (orthogonal.CONSTANT, *orthogonal.POLES[0], *orthogonal.POLES[1]),
}


def made_orthogonal(library, method, x):
    """Between two neighbours in one buffer, which must stay as they are."""
    flat = F.pad(x.flatten(), (64, 64), value=7.0)
    library.call(method, flat, torch.tensor([[64, *x.shape]]), 1, *METHODS[method])
    assert (flat[:64] == 7).all() and (flat[-64:] == 7).all()
    return flat[64:-64].view(x.shape)


@pytest.mark.parametrize("shape", [(8, 8), (128, 128), (37, 301), (410, 150), (97, 96)])
@pytest.mark.parametrize("spectrum", ["flat", "steep", "one"])
@pytest.mark.parametrize("method", METHODS)
def test_muon_stays_far_closer_to_float64_than_the_usual_bf16_iteration(library, shape, spectrum, method):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(side, min(shape))).Q for side in shape)
    place = torch.arange(1.0, min(shape) + 1)
    x = left * {"flat": place**-0.5, "steep": place**-2, "one": place == 1}[spectrum] @ right.t() * 1e-3
    expected = getattr(orthogonal, method)(x.double()[None])[0]
    exact, usual = (orthogonal.newton_schulz(each[None])[0] for each in (x.double(), x.bfloat16()))
    error = (made_orthogonal(library, method, x) - expected).norm() / expected.norm()
    assert error < 0.1 * (usual - exact).norm() / exact.norm()
    assert error < {"flat": 1e-4 if method == "newton_schulz" else 1e-3, "steep": 2e-2, "one": 0.1}[spectrum]


@given(st.integers(8, 200), st.integers(8, 200), st.integers(1, 200), st.integers(-12, 6), st.integers(0, 4))
def test_the_rational_update_is_bounded_and_goes_downhill(library, rows, columns, rank, exponent, unevenness):
    """Low ranks and very uneven rows give the worst-conditioned inverses."""
    torch.manual_seed(0)
    x = torch.randn(rows, rank) @ torch.randn(rank, columns) * (unevenness * torch.randn(rows, 1)).exp()
    x *= 10.0**exponent / x.norm()
    found = made_orthogonal(library, "rational", x).double()
    assert torch.linalg.matrix_norm(found, 2) < 1.3 and (found * x).sum() > 0.6 * x.double().norm()


@pytest.mark.parametrize("method", METHODS)
def test_a_matrix_without_a_gradient_gets_no_update(library, method):
    assert not made_orthogonal(library, method, torch.zeros(60, 70)).any()


def test_adam_against_torchs(library):
    torch.manual_seed(0)
    weight, mean, square = torch.randn(1003), torch.zeros(1003), torch.zeros(1003)
    adam = torch.optim.AdamW([theirs := weight.clone()], 0.1, (0.9, 0.99), 1e-6, 0.5)
    for step in (1, 2, 3):
        theirs.grad = (gradient := torch.randn(1003)) / 4
        adam.step()
        numbers = 0.25, 0.9, 0.99, 0.95, 0.1 / (1 - 0.9**step), (1 - 0.99**step) ** -0.5, 1e-6
        library.call("adam", weight, weight, gradient, mean, square, 1003, *numbers)
        assert not gradient.any()
    torch.testing.assert_close(weight, theirs)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", ["attention.self.query.bias", "intermediate.dense.bias"])
def test_no_kernel_hides_an_overflow(library, name, value):
    model = make_model()
    model.bert.encoder.layer[0].get_parameter(name).data[5] = value
    loss, slopes = gradients(model, CpuOps(library), random_batch([20, 9], WORDS))
    assert not torch.tensor(loss).isfinite() and not all(slope.isfinite().all() for slope in slopes.values())


def test_the_build_names_every_source():
    assert sorted(build.FILES) == sorted(path.stem for path in build.SOURCES.glob("*.c"))


def test_without_a_compiler_there_is_a_warning_and_no_error(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(kernels.cpu.library, "_build", kernels.cpu.library._build.__wrapped__)
    with caplog.at_level(logging.WARNING):
        assert type(choose_ops(named_config("tiny"), torch.device("cpu"), torch.float32)) is Ops
    assert "no working C compiler" in caplog.text


def test_the_same_holds_for_bf16_where_only_the_fp32_library_is_cached(native, monkeypatch, caplog):
    monkeypatch.setenv("PRETRAIN_KERNELS", "bf16-unit")
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(kernels.cpu.library, "_build", functools.cache(kernels.cpu.library._build.__wrapped__))
    monkeypatch.setattr(
        build, "compiled", lambda *flags, real=build.compiled: real(*flags) if flags[1:] else native._library
    )
    chosen = [choose_ops(named_config("tiny"), torch.device("cpu"), each) for each in (torch.float16, torch.bfloat16)]
    assert list(map(type, chosen)) == [CpuOps, Ops] and caplog.text.count("no working C compiler") == 1


@pytest.mark.parametrize(
    ("processor", "lanes", "expected"),
    [
        ("AuthenticAMD avx2", 8, [OwnProducts, OwnProducts, OwnProducts]),
        ("AuthenticAMD avx512f avx512_bf16", 16, [OwnProducts, OwnProducts, OwnBf16Products]),
        ("GenuineIntel avx512f", 16, [Products, OwnProducts, OwnProducts]),
        ("GenuineIntel avx512f amx_bf16", 16, [Products, OwnProducts, Bf16Products]),
        ("aarch64 asimd bf16", 4, [Products, Products, Products]),
    ],
)
def test_products_follow_from_the_kind_of_cpu(monkeypatch, processor, lanes, expected):
    monkeypatch.setattr(build, "processor", lambda: processor)
    monkeypatch.setattr(build, "compiled", lambda target: Mock(vector_lanes=lambda: lanes))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert [type(products_for(Kernels(), dtype)) for dtype in FORMATS] == expected


@pytest.mark.parametrize("kind", [OwnProducts, Products, Bf16Products, OwnBf16Products])
@pytest.mark.parametrize("size", [40, 512])
def test_every_kind_of_product_multiplies_and_adds(native, kind, size):
    torch.manual_seed(0)
    ops, (a, b, old) = CpuOps(native), torch.randn(3, size, size)
    ops.products = kind(native, dtype := torch.bfloat16 if issubclass(kind, Bf16Products) else torch.float32)
    expected = a.t().to(dtype).double() @ b.to(dtype).double()
    for found in (ops.matmul(a.t(), b), ops.matmul(a.t(), b, old.clone()) - old):
        torch.testing.assert_close(found, expected.float(), atol=2e-4, rtol=torch.finfo(dtype).eps)
    found = ops.word_logits(a.t(), b.t().contiguous(), bias := old[0].to(dtype).float())
    torch.testing.assert_close(found, (expected + bias).float(), atol=2e-4, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("own", [True, False])
def test_the_path_for_a_bf16_unit_is_as_exact_as_emulated_bf16(native, family, dropout, own):
    """Both kinds of product multiply bf16 on any CPU, if slowly. All three drop the same elements."""
    model, batch = make_model(family, dropout), random_batch([150, 7, 33, 1], WORDS, pairs=family == "bert")
    on_unit, emulated = (
        CpuOps(changed(native, bf16_unit=unit, own_bf16_products=own), torch.bfloat16) for unit in (True, False)
    )
    assert "bf16 unit" in on_unit.describe() and "bf16 unit" not in emulated.describe()
    (loss, exact), (unit_loss, ours), (_, usual) = (
        gradients(model, ops, batch) for ops in (CpuOps(native), on_unit, emulated)
    )
    assert unit_loss == pytest.approx(loss, rel=5e-3) and ours.keys() == exact.keys()
    floor = 1e-4 * max(each.norm() for each in exact.values())  # a key's bias has no gradient but noise
    for name, slope in exact.items():
        assert 0 < (ours[name] - slope).norm() < 3 * (usual[name] - slope).norm() + 0.01 * slope.norm() + floor, name
    model.activation_checkpointing = True
    torch.testing.assert_close(gradients(model, on_unit, batch)[1], ours, atol=0, rtol=0)


def test_a_run_on_a_bf16_unit_follows_fp32_and_resumes_exactly(native, monkeypatch, small, tmp_path):
    monkeypatch.setattr(native, "bf16_unit", True)
    flags = [*small, "--max-steps", 12, "--optimizer", "muon"]
    cli(*flags, "--precision", "fp32", "--output-dir", tmp_path / "fp32")
    cli(*flags, "--precision", "bf16", "--output-dir", tmp_path / "whole")
    cli(*flags, "--precision", "bf16", "--output-dir", tmp_path / "halves", "--stop-at-step", 5)
    cli(*flags, "--precision", "bf16", "--output-dir", tmp_path / "halves")
    assert weights(tmp_path / "halves") == weights(tmp_path / "whole")
    assert metrics(tmp_path / "whole", "loss") == pytest.approx(metrics(tmp_path / "fp32", "loss"), abs=0.01)


@pytest.mark.long
@pytest.mark.parametrize("activations", ["-DFP32_ACTIVATIONS", "-DBF16_ACTIVATIONS"])
def test_the_kernels_compile_for_avx512(native, activations):
    if platform.machine() != "x86_64":
        pytest.skip("needs an x86 compiler")
    assert build.compiled("-march=skylake-avx512", activations).vector_lanes() == 16


@given(st.integers(1, 70), st.integers(256, 400), st.integers(256, 700), st.booleans(), st.booleans())
def test_int16_products_are_finer_than_fp16_and_never_overflow(library, m, n, k, has_bias, are_equal):
    """Equal rows have the largest product that their norms allow."""
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(k, n, has_bias), torch.randn(m, k) * 10.0 ** torch.randint(-6, 6, (m, 1))
    with torch.no_grad():
        if are_equal:
            layer.weight.copy_(x[0].sign())
            x = x[0].sign() * x[:, :1]
        ours, exact = Int16Ops(library).linear(x, layer), copy.deepcopy(layer).double()(x.double())
    assert ((ours - exact).norm(dim=1) < 2e-4 * exact.norm(dim=1)).all()


@torch.no_grad()
def test_an_int16_row_depends_on_nothing_else(native, three_threads):
    layer, x, ops = torch.nn.Linear(3000, 300), torch.randn(200, 3000), Int16Ops(native)
    x[5], x[6, 7], x[8, 9] = 0, torch.inf, torch.nan
    together = ops.linear(x, layer)
    torch.set_num_threads(1)
    alone = torch.cat([ops.linear(row[None], layer) for row in x])
    torch.testing.assert_close(together, alone, atol=0, rtol=0, equal_nan=True)
    assert torch.equal(together[5], layer.bias) and together.isfinite().any(1).sum() == 198
