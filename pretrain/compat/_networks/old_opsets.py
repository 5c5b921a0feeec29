"""Exporting today's attention at opsets 12 and 13, which ORTTrainer programs ask for.

torch's exporter offers these operators from opset 14 on, though earlier opsets can state them.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.onnx import symbolic_helper, symbolic_opset13, symbolic_opset14, utils


@contextmanager
def attention_operators(opset: int) -> Iterator[None]:
    """Inside, `torch.onnx.export` knows the operators of attention at `opset`."""
    operators = {
        "aten::scaled_dot_product_attention": _attention,
        "aten::tril": functools.partial(_triangle, upper=False),
        "aten::triu": functools.partial(_triangle, upper=True),
        "aten::unflatten": symbolic_opset13.unflatten,
    }
    with ExitStack() as stack:
        for name, symbolic in operators.items() if opset < 14 else ():
            utils.register_custom_op_symbolic(name, symbolic, opset)
            stack.callback(utils.unregister_custom_op_symbolic, name, opset)
        yield


def _attention(g: Any, query: Any, key: Any, value: Any, mask: Any, dropout: Any, causal: Any, *rest: Any) -> Any:
    if symbolic_helper._parse_arg(causal, "b"):
        allowed = g.op("GreaterOrEqual", _column(g, _range(g, query, -2)), _range(g, key, -2))
        mask, causal = g.op("Where", allowed, _constant(g, 0.0), _constant(g, -math.inf)), _constant(g, False)
    return symbolic_opset14.scaled_dot_product_attention(g, query, key, value, mask, dropout, causal, *rest)


def _triangle(g: Any, matrix: Any, diagonal: Any, *, upper: bool) -> Any:
    offsets = g.op("Sub", _range(g, matrix, -1), _column(g, _range(g, matrix, -2)))
    kept = g.op("GreaterOrEqual" if upper else "LessOrEqual", offsets, diagonal)
    if matrix.type().dtype() == torch.bool:
        return g.op("And", kept, matrix)
    return g.op("Where", kept, matrix, _constant(g, 0, matrix.type().dtype()))


def _range(g: Any, tensor: Any, axis: int) -> Any:
    return g.op("Range", _constant(g, 0), g.op("Gather", g.op("Shape", tensor), _constant(g, axis)), _constant(g, 1))


def _column(g: Any, vector: Any) -> Any:
    return g.op("Reshape", vector, _constant(g, [-1, 1]))


def _constant(g: Any, value: Any, dtype: torch.dtype | None = None) -> Any:
    return g.op("Constant", value_t=torch.tensor(value, dtype=dtype))
