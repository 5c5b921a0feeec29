"""Our encoder against stock `transformers`."""

import copy
import dataclasses

import pytest
import torch
import transformers

from pretrain import kernels
from pretrain.model import Ops, build_model, choose_ops, parse_config
from pretrain.model.init.weight_init import init_as_published
from pretrain.model.io.huggingface import load_stock, save_stock
from pretrain.model.ops.cpu import CpuOps
from pretrain.parallel import Group
from pretrain.trainer.precision import DTYPES
from tests.helpers import masked_lm_engine, padded, random_batch, weigh

LENGTHS = [150, 7, 33, 1, 64, 290, 32]
WORDS = 333


def make_model(family="bert", dropout=0.0, **changes):
    shape = {"hidden_size": 72, "num_hidden_layers": 3, "num_attention_heads": 3, "intermediate_size": 301}
    shape |= {"model_type": family, "vocab_size": WORDS, "local_attention": 20, "global_attn_every_n_layers": 2}
    config = parse_config(shape | changes).with_tokens(int(family != "bert"), 2, 3)
    model = build_model(config.with_dropout(dropout))
    init_as_published(model, 0)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():  # zero biases and flat attention would hide mistakes
        for parameter in model.parameters():
            parameter += 0.08 * torch.randn(parameter.shape, generator=generator)
    return model


def make_ops(kind, model, precision="fp32"):
    dtype = DTYPES[precision]
    if kind == "torch":
        return Ops(dtype)
    if kind.startswith("cuda"):
        ops = choose_ops(model.cuda().config, torch.device("cuda", 0), dtype, compile=kind == "cuda")
        has_kernels = kind == "cuda" and precision != "fp32" and torch.cuda.get_device_capability() >= (8, 0)
        assert ("kernels" in ops.describe()) == has_kernels
        return ops
    if (library := copy.copy(kernels.load())) is None:
        pytest.skip("needs a C compiler")
    library.own_products, library.is_intel, library.bf16_unit = kind == "kernels", False, False
    return CpuOps(library, dtype)


KINDS = ["kernels", "kernels with torch's products", "torch"]
KINDS += [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("cuda", "cuda without kernels")]
FAMILIES = ["bert", "modernbert"]


def gradients(model, ops, batch, precision="fp32", scale=1.0, fill=lambda batch: batch):
    model.zero_grad()
    torch.manual_seed(0)
    weighted = dataclasses.replace(weigh([batch], Group())[0], batch=fill(batch))
    loss = masked_lm_engine(model, precision, ops).backward(weighted, scale).sum().item()
    return loss, {name: p.grad.cpu() / scale for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "modernbert"])
def test_loss_and_every_gradient_match_stock(kind, family, tmp_path):
    model = make_model(family)
    save_stock(model, tmp_path)
    task = transformers.AutoModelForPreTraining if family == "bert" else transformers.AutoModelForMaskedLM
    stock, report = task.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    batch = random_batch(LENGTHS, WORDS, pairs=family == "bert")
    inputs = padded(batch, model.config.pad_token_id)
    expected = stock(**{name: x for name, x in inputs.items() if "type" not in name or model.config.segments > 1}).loss
    expected.backward()

    loss, ours = gradients(model, make_ops(kind, model), batch)
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    theirs = {name: stock.get_parameter(model.config.stock_name(name)).grad for name in ours}
    assert len(theirs) == len(list(stock.parameters()))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("precision", "least", "most"), [("fp16", 1e-4, 1e-2), ("bf16", 2e-3, 6e-2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bits_really_round(kind, family, precision, least, most):
    model, batch = make_model(family), random_batch(LENGTHS, WORDS, pairs=family == "bert")
    exact = torch.cat([g.flatten() for g in gradients(model, Ops(), batch)[1].values()])
    _, rounded = gradients(model, make_ops(kind, model, precision), batch, precision, scale=1024)
    assert least < (torch.cat([g.flatten() for g in rounded.values()]) - exact).norm() / exact.norm() < most


@pytest.mark.parametrize("kind", KINDS)
def test_fp16_overflows_and_underflows(kind):
    model, batch = make_model(), random_batch([20, 9], WORDS)
    ops, name = make_ops(kind, model, "fp16"), "bert.encoder.layer.0.output.dense.weight"
    loss, huge = gradients(model, ops, batch, "fp16", scale=2.0**30)
    assert loss < 20 and not huge[name].isfinite().all()
    assert not gradients(model, ops, batch, "fp16", scale=2.0**-30)[1][name].any()


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("bert", ["bert.embeddings.position_embeddings.weight", "bert.encoder.layer.0.attention.self.key.weight"]),
        ("modernbert", ["model.layers.0.mlp.Wi.weight", "model.layers.1.attn.Wqkv.weight"]),
    ],
)
def test_with_dropout_the_gradient_is_the_slope_of_the_loss(kind, family, names):
    model, batch = make_model(family, dropout=0.3), random_batch([150, 9, 40], WORDS, pairs=family == "bert")
    ops = make_ops(kind, model)
    loss, slopes = gradients(model, ops, batch)
    assert abs(loss - gradients(copy.deepcopy(model).eval(), ops, batch)[0]) > 1e-3
    for name in names:
        ends = []
        for step in (0.02, -0.02):
            moved = copy.deepcopy(model)
            moved.get_parameter(name).data += step * slopes[name] / slopes[name].norm()
            ends.append(gradients(moved, ops, batch)[0])
        assert (ends[0] - ends[1]) / 0.04 == pytest.approx(slopes[name].norm().item(), rel=0.01)


@pytest.mark.parametrize("kind", KINDS[:4])
@pytest.mark.parametrize("family", FAMILIES)
def test_activation_checkpointing_changes_no_bit(kind, family):
    precision = "fp16"
    model, batch = make_model(family, dropout=0.1), random_batch(LENGTHS, WORDS, pairs=family == "bert")
    ops = make_ops(kind, model, precision)
    expected = gradients(model, ops, batch, precision)
    model.activation_checkpointing = True
    torch.testing.assert_close(gradients(model, ops, batch, precision), expected, atol=0, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_micro_batch_with_no_target_adds_nothing(kind):
    model = make_model()
    assert gradients(model, make_ops(kind, model), random_batch([5, 3], WORDS, pairs=False, rate=0)) == (0, {})


def test_loading_names_the_heads_that_a_model_lacks(tmp_path):
    model = make_model()
    stock = transformers.BertModel(transformers.BertConfig(**model.config.model_dump()), add_pooling_layer=False)
    stock.save_pretrained(tmp_path)
    missing = load_stock(model, str(tmp_path))
    assert set(missing) == {name for name in model.state_dict() if name.startswith(("cls.", "bert.pooler"))}
    for name, tensor in stock.state_dict().items():
        assert torch.equal(model.get_parameter(f"bert.{name}"), tensor)
