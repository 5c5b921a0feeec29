"""A model as an ONNX file, which takes padded batches of any size and length, as a stock tokenizer makes them."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pretrain.model.classifier import Classifier
from pretrain.model.encoder import Encoder
from pretrain.model.families.stock.model import StockEncoder
from pretrain.model.inputs import Tokens
from pretrain.model.io.huggingface import input_names, run_stock
from pretrain.model.ops.reference import Ops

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
    def __init__(self, model: Encoder | Classifier, head: bool) -> None:
        super().__init__()
        self.model, self.head = model, head

    def forward(self, ids: Tensor, mask: Any, types: Tensor | None = None) -> tuple[Tensor, ...]:
        model, ops = self.model, _PaddedOps()
        positions = (mask.cumsum(1) - 1) * mask  # they count real tokens, so padding may stand on either side
        tokens = Tokens(ids, torch.zeros_like(ids) if types is None else types, positions, None, mask, mask)
        x = (model.encoder if isinstance(model, Classifier) else model)(tokens, ops)
        if not self.head:
            return (x,)
        if isinstance(model, Classifier):
            pooled = (mask if model.pools_by_mean else mask * (positions == 0)).to(x.dtype)[:, :, None]
            return model.head((x * pooled).sum(1) / pooled.sum(1).clamp(min=1), ops), x
        return nn.functional.linear(model.transform(x, ops), *model.decoder), x


class _Stock(nn.Module):
    """A stock module takes padded batches already."""

    def __init__(self, stock: Any, head: bool) -> None:
        super().__init__()
        self.stock, self.head = stock, head

    def forward(self, ids: Tensor, mask: Tensor, types: Tensor | None = None) -> tuple[Tensor, ...]:
        inputs = {"input_ids": ids, "attention_mask": mask} | ({} if types is None else {"token_type_ids": types})
        return run_stock(self.stock, inputs) if self.head else (self.stock.base_model(**inputs)[0],)


def output_names(head: bool) -> list[str]:
    return ["logits", "last_hidden_state"] if head else ["last_hidden_state"]


def write_onnx(model: Encoder | Classifier, path: Path, head: bool) -> None:
    """The weights of a model over 2 GB go into files beside `path`."""
    inputs, outputs = input_names(model.config), output_names(head)
    axes = {name: {0: "batch", 1: "length"} for name in inputs + outputs}
    if head and isinstance(model, Classifier):
        axes["logits"] = {0: "batch"}
    encoder = model.encoder if isinstance(model, Classifier) else model
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])  # a module may skip the mask of a batch without padding
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer's warnings; the export is checked by running the file
        torch.onnx.export(
            (_Stock(encoder.stock, head) if isinstance(encoder, StockEncoder) else _Padded(model, head)).eval(),
            tuple(mask if name == "attention_mask" else torch.zeros_like(mask) for name in inputs),
            str(path),
            input_names=inputs,
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )
