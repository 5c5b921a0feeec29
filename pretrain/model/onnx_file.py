"""A model as an ONNX file, which takes padded batches of any size and length, as a stock tokenizer makes them."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pretrain.model.bert import Bert
from pretrain.model.classifier import Classifier
from pretrain.model.ops import Ops
from pretrain.model.stock import input_names

_OPSET = 17  # the first with LayerNormalization


class _PaddedOps(Ops):
    """Tensors are [batch, length, width], and a layer's layout is what to add to the scores of its keys."""

    def linears(self, x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
        return tuple(self.linear(x, layer) for layer in layers)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Any, heads: int, rate: float) -> Tensor:
        batch, length, width = q.shape
        size = int(width) // heads
        q, k, v = (x.reshape(batch, length, heads, size) for x in (q, k, v))
        scores = q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1) * size**-0.5
        context: Tensor = (scores + layout).softmax(-1) @ v.permute(0, 2, 1, 3)
        return context.permute(0, 2, 1, 3).reshape(batch, length, heads * size)


class _Padded(nn.Module):
    def __init__(self, model: Bert | Classifier, head: bool) -> None:
        super().__init__()
        self.model, self.head = model, head

    def forward(self, ids: Tensor, mask: Tensor, types: Tensor | None = None) -> tuple[Tensor, ...]:
        model, config, ops = self.model, self.model.config, _PaddedOps()
        bert = (model.encoder if isinstance(model, Classifier) else model).bert
        # Positions count real tokens, so padding may stand on either side.
        positions = (mask.cumsum(1) - 1) * mask + config.position_offset
        tables = bert.embeddings
        x = tables.word_embeddings(ids) + tables.token_type_embeddings(
            torch.zeros_like(ids) if types is None else types
        )
        x = tables.LayerNorm(x + tables.position_embeddings(positions))
        key_bias = (1 - mask[:, None, None, :]).float() * -1e4  # still finite if the file is converted to fp16
        for layer in bert.encoder.layer:
            x = layer(x, None, key_bias, ops)
        if not self.head:
            return (x,)
        if isinstance(model, Classifier):
            first = (mask * (positions == config.position_offset)).to(x.dtype)
            return model.head((x * first[:, :, None]).sum(1), ops), x
        transform = model.cls.predictions.transform
        return nn.functional.linear(transform.LayerNorm(ops.linear_gelu(x, transform.dense)), *model.decoder), x


def output_names(head: bool) -> list[str]:
    return ["logits", "last_hidden_state"] if head else ["last_hidden_state"]


def write_onnx(model: Bert | Classifier, path: Path, head: bool) -> None:
    """The weights of a model over 2 GB go into files beside `path`."""
    inputs, outputs = input_names(model.config), output_names(head)
    axes = {name: {0: "batch", 1: "length"} for name in inputs + outputs}
    if head and isinstance(model, Classifier):
        axes["logits"] = {0: "batch"}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer's doubts are settled by running the file afterwards
        torch.onnx.export(
            _Padded(model, head).eval(),
            tuple(torch.full((2, 3), int(name == "attention_mask")) for name in inputs),
            str(path),
            input_names=inputs,
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )
