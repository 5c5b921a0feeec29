"""A model as an ONNX file, which takes padded batches of any size and length, as a stock tokenizer makes them."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pretrain.model import ModelConfig
from pretrain.model.classifier import Classifier
from pretrain.model.encoder import Encoder
from pretrain.model.families.stock.model import StockEncoder
from pretrain.model.inputs import Tokens
from pretrain.model.io.huggingface import input_names, run_stock
from pretrain.model.networks import ANSWERING, Embedder, Tagger
from pretrain.model.ops.reference import Ops
from pretrain.tasks.onnx_network import HIDDEN, LOGITS, SPANS, VECTORS

Network = Encoder | Classifier | Tagger | Embedder

_OPSET = 17  # the first with LayerNormalization


class _PaddedOps(Ops):
    """Tensors are [batch, length, width], and a layout is the attention mask, [batch, length]."""

    def attend(
        self, projected: Sequence[Tensor], layout: Any, heads: int, rate: float, window: int | None = None
    ) -> Tensor:
        batch, length, width = projected[0].shape
        size = int(width) // heads
        q, k, v = (x.reshape(batch, length, heads, size) for x in projected)
        hidden = layout[:, None, None, :] == 0
        if window is not None:
            places = layout.cumsum(1)
            hidden = hidden | ((places[:, None, :, None] - places[:, None, None, :]).abs() > window)
        scores = q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1) * size**-0.5
        probs = (scores + hidden.float() * -1e4).softmax(-1)  # still finite if the file is converted to fp16
        context: Tensor = probs @ v.permute(0, 2, 1, 3)
        return context.permute(0, 2, 1, 3).reshape(batch, length, heads * size)


class _Padded(nn.Module):
    def __init__(self, model: Network, head: bool) -> None:
        super().__init__()
        self.model, self.head = model, head

    def forward(self, ids: Tensor, mask: Any, types: Tensor | None = None) -> tuple[Tensor, ...]:
        model, encoder, ops = self.model, encoder_of(self.model), _PaddedOps()
        positions = (mask.cumsum(1) - 1) * mask  # they count real tokens, so padding may stand on either side
        if isinstance(encoder, StockEncoder):  # which takes padded batches already
            inputs = {"input_ids": ids, "attention_mask": mask} | ({} if types is None else {"token_type_ids": types})
            if self.head and isinstance(model, Encoder | Classifier):
                outputs, x = run_stock(encoder.stock, inputs)
                return outputs.logits, x
            x = encoder.body(**inputs)[0]
        else:
            x = encoder(
                Tokens(ids, torch.zeros_like(ids) if types is None else types, positions, None, mask, mask), ops
            )
        if not self.head:
            return (x,)
        if isinstance(model, Tagger):
            logits = model.head(x, ops)
            return (logits[:, :, 0], logits[:, :, 1], x) if model.task == ANSWERING else (logits, x)
        if isinstance(model, Encoder):
            return nn.functional.linear(model.transform(x, ops), *model.decoder), x
        mode = model.pooling.mode if isinstance(model, Embedder) else "mean" if model.pools_by_mean else "cls"
        chosen = (mask * (positions == 0) if mode == "cls" else mask).to(x.dtype)[:, :, None]
        pooled = (x + (chosen - 1) * 1e4).amax(1) if mode == "max" else (x * chosen).sum(1) / chosen.sum(1).clamp(min=1)
        return model.head(pooled) if isinstance(model, Embedder) else model.head(pooled, ops), x


def encoder_of(model: Network) -> Encoder:
    return model if isinstance(model, Encoder) else model.encoder


def output_names(model: Network, head: bool) -> dict[str, bool]:
    """In order, each with whether it has a value for every token."""
    if not head:
        return {HIDDEN: True}
    if isinstance(model, Tagger) and model.task == ANSWERING:
        return dict.fromkeys([*SPANS, HIDDEN], True)
    return {VECTORS if isinstance(model, Embedder) else LOGITS: isinstance(model, Encoder | Tagger), HIDDEN: True}


def write_onnx(model: Network, config: ModelConfig, path: Path, head: bool) -> None:
    """`config` decides the inputs. The weights of a model over 2 GB go into files beside `path`."""
    inputs, outputs = input_names(config), output_names(model, head)
    axes = {name: {0: "batch"} | ({1: "length"} if outputs.get(name, True) else {}) for name in (*inputs, *outputs)}
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])  # a module may skip the mask of a batch without padding
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer's warnings; the export is checked by running the file
        torch.onnx.export(
            _Padded(model, head).eval(),
            tuple(mask if name == "attention_mask" else torch.zeros_like(mask) for name in inputs),
            str(path),
            input_names=inputs,
            output_names=list(outputs),
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )


def write_int8(source: Path, path: Path) -> None:
    """The matrices and tables in 8 bits. Activations are scaled as they come, so no calibration text is needed.

    Weights use 7 of the bits, since on an x86 CPU without VNNI the sum of two 8-bit products can overflow.
    """
    # If the root logger has no handler, the quantizer gives it one for good.
    logging.root.addHandler(quiet := logging.NullHandler())
    try:
        from onnxruntime.quantization import QuantType, quantize_dynamic

        kinds = ["MatMul", "Gather"]
        quantize_dynamic(source, path, kinds, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)
    finally:
        logging.root.removeHandler(quiet)
