"""The ONNX Runtime engine, against the torch engine."""

import shutil
import sys
import types

import numpy as np
import pytest
import torch
import transformers

from pretrain.engines.onnx.engine import OnnxEngine
from pretrain.errors import UserError
from pretrain.model import Ops, parse_config
from pretrain.model.families.bert.model import Bert
from pretrain.objectives.mlm import MaskedLM
from pretrain.objectives.objective import Weighted
from tests.helpers import SMALL_MODEL, cli, launch, masked_lm_engine, metrics, random_batch, weights

pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
ONNX = ["--engine", "onnxruntime"]


def make_model(dropout=0.0, **settings):
    torch.manual_seed(0)
    model = Bert(parse_config({"vocab_size": 50, **SMALL_MODEL, **settings}).with_dropout(dropout))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def onnx_engine(model, precision):
    return OnnxEngine(MaskedLM(model, Ops(), precision), precision)


def gradients(model, engine, batches, scale=1.0, seed=0):
    """The micro-batches' losses, and the unscaled gradient that they add up to."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.grad = torch.zeros_like(parameter)
    torch.manual_seed(seed)
    losses = torch.stack([engine.backward(Weighted(batch, (0.1, 0.3)), scale) for batch in batches])
    return losses, torch.cat([parameter.grad.flatten() for parameter in trainable]) / scale


@pytest.mark.parametrize(
    ("family", "pairs"), [("bert", True), *((each, False) for each in ("bert", "roberta", "distilbert", "electra"))]
)
def test_losses_and_gradients_are_the_torch_engines(family, pairs):
    model = make_model(model_type=family, pad_token_id=1, embedding_size=16)
    if not pairs:
        model.freeze_sentence_head()
    shapes = [([9, 30, 2, 17], 0.2), ([12], 0.5), ([5, 1], 0.0)]  # the last has no target
    batches = [random_batch(lengths, 50, pairs=pairs, rate=rate) for lengths, rate in shapes]
    expected = gradients(model, masked_lm_engine(model, "fp32"), batches)
    torch.testing.assert_close(gradients(model, onnx_engine(model, "fp32"), batches, scale=64.0), expected)


def test_distilbert_drops_what_the_stock_model_drops(monkeypatch):
    model, rates = make_model(dropout=0.2, model_type="distilbert"), []
    stock = transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**model.config.stock_values()))
    stock.set_attn_implementation("eager")
    module, batch = MaskedLM(model, Ops(), "fp32").traceable(), random_batch([9], 50, pairs=False)
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *_, **__: rates.append(p) or x)
    stock(torch.tensor(batch.input_ids)[None])
    expected, rates[:] = list(rates), []
    module(**module.inputs(Weighted(batch, (1.0, 1.0))))
    assert rates == expected == [0.2] * 5


def test_fp16_rounds_overflows_and_underflows():
    model, batches = make_model(), [random_batch([9, 30], 50)]
    _, exact = gradients(model, onnx_engine(model, "fp32"), batches)
    engine = onnx_engine(model, "fp16")
    small, fitting, (loss, large) = (gradients(model, engine, batches, scale) for scale in (2.0**-20, 2.0**10, 2.0**30))
    assert 1e-5 < (fitting[1] - exact).norm() / exact.norm() < 3e-3
    assert (small[1] - exact).norm() / exact.norm() > 0.1
    assert loss.isfinite().all() and not large.isfinite().all()


def test_dropout_and_sums_repeat_on_several_threads():
    model, batches = make_model(dropout=0.2), [random_batch([120] * 16, 50)]
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    engines = [onnx_engine(model, "fp32") for _ in range(2)]
    torch.set_num_threads(before)
    first = gradients(model, engines[0], batches)
    for engine in engines:
        torch.testing.assert_close(gradients(model, engine, batches), first, rtol=0, atol=0)
    assert not torch.equal(gradients(model, engines[0], batches, seed=1)[0], first[0])


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("indices", [1, [[0, -1], [2, 0]]])
def test_the_gradient_of_any_gather(axis, indices):
    from pretrain.engines.onnx.sessions import GradientSession, SessionSettings

    shape = "[2, 2]" if np.ndim(indices) else ""
    model = onnx.parser.parse_model(f"""<ir_version: 7, opset_import: ["": 12]>
        pick (float[3, 4, 5] table, int64{shape} indices) => (float loss) {{
            picked = Gather<axis = {axis}>(table, indices) square = Mul(picked, picked)
            loss = ReduceSum<keepdims = 0>(square)
        }}""")
    table, indices = torch.arange(60.0).view(3, 4, 5).requires_grad_(), torch.tensor(indices)
    (expected,) = torch.autograd.grad(table.movedim(axis, 0)[indices].square().sum(), table)
    session = GradientSession(model, "loss", {"table": table}, SessionSettings(torch.device("cpu")))
    session.backward({"indices": indices}, 1.0, ["loss"])
    torch.testing.assert_close(table.grad, expected)


def test_what_it_cannot_run_is_refused_by_name(monkeypatch):
    with pytest.raises(UserError, match="bf16"):
        onnx_engine(make_model(), "bf16")
    with pytest.raises(UserError, match="cannot run on meta"):
        onnx_engine(make_model().to("meta"), "fp32")
    for module, message in ((types.ModuleType("onnxruntime"), "plain onnxruntime"), (None, r"\.\[onnxruntime\]")):
        monkeypatch.setitem(sys.modules, "onnxruntime", module)
        with pytest.raises(UserError, match=message):
            onnx_engine(make_model(), "fp32")


def test_two_ranks_learn_as_the_torch_engine_does_and_checkpoints_cross_over(small, tmp_path):
    flags = [*small, "--dropout", 0, "--max-steps", 60, "--learning-rate", 3e-3, "--weight-init", "bert"]
    runs = {"torch": ["--engine", "torch", "--precision", "fp32"], "onnxruntime": ONNX}
    launch("-m", "pretrain", *flags, *ONNX, "--stop-at-step", 40, "--output-dir", tmp_path / "onnxruntime", ranks=2)
    cli(*flags, *runs["torch"], "--stop-at-step", 40, "--output-dir", tmp_path / "torch")
    shutil.copytree(tmp_path / "torch", tmp_path / "reference")
    for folder, engine in (("reference", "torch"), ("torch", "onnxruntime"), ("onnxruntime", "torch")):
        cli(*flags, *runs[engine], "--output-dir", tmp_path / folder)

    expected = metrics(tmp_path / "reference", "loss")
    for folder in runs:
        found = metrics(tmp_path / folder, "loss")
        print(f"{folder} first: losses differ by at most {np.abs(np.subtract(found, expected)).max():.1e}")
        assert found == pytest.approx(expected, abs=1e-3)
    assert np.mean(found[35:40]) < np.mean(found[:5]) - 0.3


def test_a_run_with_dropout_and_fp16_resumes_exactly(small, tmp_path):
    flags = [*small, *ONNX, "--fp16", "--max-steps", 6, "--gradient-accumulation-steps", 2]
    cli(*flags, "--output-dir", tmp_path / "whole")
    cli(*flags, "--output-dir", tmp_path / "halves", "--stop-at-step", 3)
    cli(*flags, "--output-dir", tmp_path / "halves")
    assert weights(tmp_path / "halves") == weights(tmp_path / "whole")
    assert not all(metrics(tmp_path / "whole", "skipped"))
