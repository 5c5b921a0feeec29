"""Every masked language model of stock `transformers`, held to it on a tiny random configuration."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from pretrain.errors import UserError
from pretrain.model import Inputs, build_model, choose_ops, parse_config
from pretrain.model.families.stock.config import why_unsuited
from pretrain.model.families.table import new_classifier
from pretrain.model.init.weight_init import init_as_published
from pretrain.model.io.huggingface import input_names, load_stock, read_stock_config, save_stock
from tests.helpers import padded, random_batch
from tests.model.test_parity import gradients
from tests.model.tiny_configs import CHANGES, SHAPE, tiny_config

CPU = torch.device("cpu")
FAST = ["bert", "roberta", "xlm-roberta", "camembert", "data2vec-text", "distilbert", "electra", "modernbert"]
TYPES = [kind for kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES if not why_unsuited(kind)]
CASES = sorted({*TYPES, *CHANGES} - {"deberta-v2"})
LENGTHS = [60, 7, 33, 8, 60, 9, 7, 9, 8]  # which the stock path takes in two groups


def make(case):
    model = build_model(parse_config(tiny_config(case)).with_dropout(0.0))
    init_as_published(model, 0)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():  # zero biases and flat attention would hide mistakes
        for parameter in model.parameters():
            parameter += 0.08 * parameter.requires_grad * torch.randn(parameter.shape, generator=generator)
    return model, choose_ops(model.config, CPU, torch.float32)


def stock_batches(batch, config):
    """One padded batch. A model whose outputs change with padding gets each sequence alone."""
    inputs = {
        name: x for name, x in padded(batch, config.pad_token_id).items() if name in [*input_names(config), "labels"]
    }
    if not config.sees_padding:
        return [inputs]
    return [{name: x[[n], :length] for name, x in inputs.items()} for n, length in enumerate(np.diff(batch.offsets))]


@pytest.mark.parametrize("case", CASES)
def test_loss_and_every_gradient_match_stock(case, tmp_path):
    model, ops = make(case)
    assert model.config.on_fast_path == (case in [*FAST, "electra wide"]) == ("stock" not in ops.describe())
    save_stock(model, tmp_path)
    stock, report = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    batch, expected = random_batch(LENGTHS, SHAPE["vocab_size"], pairs=False, rate=0.3), 0
    for inputs in stock_batches(batch, model.config):
        labels = inputs.pop("labels")
        expected += torch.nn.functional.cross_entropy(stock(**inputs).logits.mT, labels, reduction="sum")
    (expected := expected / len(batch.labels)).backward()

    model.freeze_unused()
    loss, ours = gradients(model, ops, batch)
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    theirs = {name: stock.get_parameter(model.config.stock_name(name)).grad for name in ours}
    fixed = case == "roformer"  # loading makes its table of sinusoids trainable by mistake
    assert len(theirs) + fixed == sum(each.grad is not None for each in stock.parameters())
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)

    again = build_model(read_stock_config(str(tmp_path)))
    assert again.config.model_dump() == model.config.model_dump() and load_stock(again, str(tmp_path)) == []
    for name, tensor in again.state_dict().items():
        assert torch.equal(tensor, stock.state_dict().get(model.config.stock_name(name), model.state_dict()[name]))


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_every_tokens_output_and_the_classifier_match_stock(case, tmp_path):
    model, ops = make(case)
    longest = model.config.max_length
    batch = random_batch([longest, 7, 12], SHAPE["vocab_size"], pairs=model.config.segments > 1)
    inputs, theirs = Inputs.of(batch, CPU), stock_batches(batch, model.config)
    masks = [each["attention_mask"] > 0 for each in theirs]
    theirs = [{name: x for name, x in each.items() if name != "labels"} for each in theirs]
    hidden = model.eval()(dataclasses.replace(inputs, read=None), ops)
    save_stock(model, tmp_path)
    body = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path).base_model
    expected = torch.cat([body(**each)[0][mask] for each, mask in zip(theirs, masks, strict=True)])
    torch.testing.assert_close(hidden, expected, atol=2e-5, rtol=1e-5)

    if case == "neomme":  # it has no stock classifier
        return
    classifier = new_classifier(model, ["a", "b", "c"]).eval()
    classifier.out.weight *= 30
    save_stock(classifier, tmp_path)
    stock, report = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    expected = torch.cat([stock(**each).logits for each in theirs])
    torch.testing.assert_close(classifier(inputs, ops), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("case", ["albert", "bert untied", "deberta-v2 conv", "deberta-v2 v3", "esm", "mobilebert"])
@torch.no_grad()
def test_the_output_bias_is_the_one_that_shifts_the_logits(case):
    (model, ops), hidden, shift = make(case), torch.randn(2, 32), torch.linspace(-1, 1, SHAPE["vocab_size"])
    before = model.eval().logits(hidden, ops)
    model.decoder[1].add_(shift)
    torch.testing.assert_close(model.logits(hidden, ops), before + shift)


@pytest.mark.parametrize("case", ["mpnet", "albert", "deberta-v2 v3"])
def test_a_stock_module_saves_memory_without_changing_its_gradients(case):
    model = build_model(parse_config(tiny_config(case)).with_dropout(0.1))
    init_as_published(model, 0)
    ops, batch = choose_ops(model.config, CPU, torch.float32), random_batch(LENGTHS, 120, pairs=False)

    def measured():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            return gradients(model, ops, batch), sum(kept)

    expected, memory = measured()
    model.activation_checkpointing, ops.logit_rows = True, 8
    found, less = measured()
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)
    assert less < memory / 2


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "gpt2"}, "is a gpt2 model, which is no masked language model"),
        ({"model_type": "bart"}, "is an encoder-decoder"),
        ({"model_type": "novel", "auto_map": {"AutoModel": "code.Model"}}, "own code is never run"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type"),
        ({"model_type": "ernie", "is_decoder": True}, "is a decoder"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"model_type": "mpnet", "hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "mpnet", "num_hidden_layers": 10**9}, "less than or equal to 256"),
    ],
)
def test_what_is_no_masked_language_model_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        parse_config(SHAPE | values)


def test_a_config_cannot_name_code_or_a_kernel_to_download():
    named = {"auto_map": {"AutoModel": "a.B"}, "attn_implementation": "someone/kernel", "_attn_implementation": "a/b"}
    assert not parse_config(tiny_config("mpnet") | named).stock_values().keys() & named.keys()
