"""Models, data and trainers of the kinds that ORTTrainer programs have."""

import functools
import importlib.util
import io
import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pretrain.compat import checkpoint, ort_trainer, orttrainer, set_seed
from pretrain.compat.ort_trainer import IODescription, ModelDescription

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LEARNING_RATE = IODescription("Learning_Rate", [1], torch.float32)
needs_runtime = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs onnxruntime-training")
needs_onnx = pytest.mark.skipif(not importlib.util.find_spec("onnx"), reason="needs onnx")


def seed_all(seed):
    torch.manual_seed(seed)
    set_seed(seed)


def experimental(model, description, config, loss_fn=None, **options):
    options = orttrainer.ORTTrainerOptions({"device": {"id": DEVICE}, **options})
    return orttrainer.ORTTrainer(model, description, config, loss_fn, options)


def legacy(model, description, optimizer="AdamOptimizer", loss_fn=None, attributes=None, **options):
    sides = [[IODescription(*entry[:2]) for entry in description[side]] for side in ("inputs", "outputs")]
    described = ModelDescription(*sides)
    return ort_trainer.ORTTrainer(model, loss_fn, described, optimizer, attributes, LEARNING_RATE, DEVICE, **options)


def flat_state(trainer):
    if isinstance(trainer, ort_trainer.ORTTrainer):
        return trainer.state_dict()
    with pytest.deprecated_call():
        return checkpoint.experimental_state_dict(trainer)


def assert_same(first, second):
    """Two trees, of equal keys and with leaves that are equal bit for bit."""
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same(first[key], second[key])
    elif isinstance(first, list):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    elif isinstance(first, torch.Tensor):
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    else:
        np.testing.assert_array_equal(first, second)


class Regression(nn.Module):
    DESCRIPTION = {  # noqa: RUF012
        "inputs": [("x", ["batch", 6]), ("y", ["batch", 2])],
        "outputs": [("loss", [], True), ("prediction", ["batch", 2])],
    }

    def __init__(self, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.drop, self.second = nn.Linear(6, 20), nn.Dropout(dropout), nn.Linear(20, 2)
        self.register_buffer("shift", torch.randn(6))

    def forward(self, x):
        return self.second(self.drop(self.first(x + self.shift).tanh()))

    @staticmethod
    def batch(seed, size=4):
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(size, 6, generator=generator), torch.randn(size, 2, generator=generator)


def squared_error(prediction, label):
    return ((prediction - label) ** 2).mean()


def regression(config, dropout=0.0, seed=0, **options):
    return experimental(Regression(dropout, seed), Regression.DESCRIPTION, config, squared_error, **options)


def legacy_regression(optimizer="AdamOptimizer", dropout=0.0, seed=0, **options):
    return legacy(Regression(dropout, seed), Regression.DESCRIPTION, optimizer, squared_error, **options)


def losses(trainer, steps, *extra):
    return [trainer.train_step(*Regression.batch(step), *extra)[0].item() for step in steps]


class LanguageModel(nn.Module):
    """A causal transformer of two layers, which takes [length, batch]."""

    def __init__(self, vocab, width):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 2, width, 0.2)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.embedding, self.decoder = nn.Embedding(vocab, width), nn.Linear(width, vocab)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)
        nn.init.uniform_(self.decoder.weight, -0.1, 0.1)
        angles = torch.arange(35)[:, None] * 1e4 ** (-torch.arange(0, width, 2) / width)
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], -1).view(35, 1, width))
        self.register_buffer("causal", torch.full((35, 35), -math.inf).triu(1), persistent=False)
        self.description = {
            "inputs": [("input1", [35, 20]), ("label", [700])],
            "outputs": [("loss", [], True), ("predictions", [35, 20, vocab])],
        }

    def forward(self, input1):
        x = self.embedding(input1) * math.sqrt(self.embedding.embedding_dim) + self.positions
        return self.decoder(self.layers(F.dropout(x, 0.2, self.training), self.causal, is_causal=True))


def next_word_loss(predictions, label):
    return F.cross_entropy(predictions.flatten(0, 1), label)


def window(columns, start):
    return columns[start : start + 35], columns[start + 1 : start + 36].flatten()


BERT_VOCAB = 99
BERT_INPUTS = {
    "input_ids": (["batch", "length"], BERT_VOCAB),
    "attention_mask": (["batch", "length"], 2),
    "token_type_ids": (["batch", "length"], 2),
    "masked_lm_labels": (["batch", "length"], BERT_VOCAB),
    "next_sentence_label": (["batch"], 2),
}
BERT_DESCRIPTION = {
    "inputs": [(name, shape) for name, (shape, _) in BERT_INPUTS.items()],
    "outputs": [
        ("loss", [], True),
        ("prediction_scores", ["batch", "length", BERT_VOCAB]),
        ("seq_relationship_scores", ["batch", 2]),
    ],
}


def old_bert(layers):
    """`BertForPreTraining` with the keywords and the tuple that it had in ORTTrainer's day."""
    from transformers import BertConfig, BertForPreTraining

    class OldBert(BertForPreTraining):
        def forward(
            self,
            input_ids=None,
            attention_mask=None,
            token_type_ids=None,
            position_ids=None,
            masked_lm_labels=None,
            next_sentence_label=None,
        ):
            labels = {"labels": masked_lm_labels, "next_sentence_label": next_sentence_label}
            return super().forward(input_ids, attention_mask, token_type_ids, position_ids, **labels).to_tuple()

    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 37, "type_vocab_size": 16}
    return OldBert(BertConfig(vocab_size=BERT_VOCAB, num_hidden_layers=layers, attn_implementation="eager", **sizes))


def bert_batch(seed, size=13, length=7):
    seed_all(seed)
    sizes = {"batch": size, "length": length}
    return [
        ort_trainer.generate_sample(IODescription(name, [sizes[axis] for axis in shape], torch.int64, classes), DEVICE)
        for name, (shape, classes) in BERT_INPUTS.items()
    ]


def no_decay_for_norms(name):
    return {"alpha": 0.9, "lambda": 0.0 if "bias" in name or "LayerNorm" in name else 0.01, "epsilon": 1e-6}


@functools.cache
def toy_bert():
    """A module, and the graph of it that a user would have exported."""
    import onnx

    torch.manual_seed(0)
    module, stream = old_bert(1), io.BytesIO()
    entries = BERT_DESCRIPTION["inputs"] + BERT_DESCRIPTION["outputs"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            (),
            stream,
            kwargs={name: tensor.cpu() for name, tensor in zip(BERT_INPUTS, bert_batch(0), strict=True)},
            input_names=list(BERT_INPUTS),
            output_names=[entry[0] for entry in BERT_DESCRIPTION["outputs"]],
            dynamic_axes={e[0]: {i: axis for i, axis in enumerate(e[1]) if isinstance(axis, str)} for e in entries},
            opset_version=14,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            dynamo=False,
        )
    return module, onnx.load_from_string(stream.getvalue())
