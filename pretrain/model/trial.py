"""Kernels are compiled for whatever GPU is there, so each job first holds them against plain torch."""

import numpy as np
import torch
from torch import Tensor

from pretrain.data.arrays import offsets_of, ranges
from pretrain.data.batch import Batch
from pretrain.model.config import ModelConfig
from pretrain.model.encoder import Encoder
from pretrain.model.families import build_model
from pretrain.model.inputs import Inputs
from pretrain.model.ops import Ops

_TOLERANCE = 0.1  # of a gradient's norm; bf16's rounding comes to about 0.02
_LENGTHS = (133, 70, 5)


def disagreement(ops: Ops, config: ModelConfig, device: torch.device) -> str | None:
    """The first weight whose gradient is wrong under `ops`, in two layers of this shape without dropout."""
    shape = {"num_hidden_layers": 2, "layer_types": None, "initializer_range": config.hidden_size**-0.5}
    config = ModelConfig.parse(config.with_dropout(0.0).model_dump() | shape)
    generator, rng = torch.Generator(device).manual_seed(0), np.random.default_rng(0)
    with device, torch.no_grad():
        model = build_model(config)
        model.draw_weights(generator)
    lengths = np.minimum(_LENGTHS, config.max_length)
    ids, positions = rng.integers(config.vocab_size, size=lengths.sum()), ranges(0, lengths)
    targets = np.flatnonzero(positions % 2)
    batch = Batch(ids, 0 * ids, positions, offsets_of(lengths), targets, ids[targets - 1], ids[:0])
    expected, found = (_gradients(model, Inputs.of(batch, device), each) for each in (Ops(), ops))
    floor = 1e-3 * max(float(gradient.norm()) for gradient in expected.values())  # a key's bias has none but noise
    for name, gradient in expected.items():
        if not (found[name] - gradient).norm() <= _TOLERANCE * gradient.norm() + floor:
            return name
    return None


@torch.enable_grad()
def _gradients(model: Encoder, inputs: Inputs, ops: Ops) -> dict[str, Tensor]:
    model.zero_grad()
    features, (weight, bias) = model.word_features(model(inputs, ops), inputs, ops), model.decoder
    with torch.no_grad():
        _, d_features, d_bias = ops.word_loss(features, weight, bias, inputs.mlm_labels, 1.0)
    torch.autograd.backward([features, bias], [d_features, d_bias])
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
