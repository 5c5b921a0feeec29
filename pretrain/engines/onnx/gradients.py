"""Gradient graphs, in fp32 or with fp16 products. No function changes the graph that it is given."""

import copy
from collections.abc import Collection
from typing import Any

import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from pretrain.engines.onnx.graphs import ancestry
from pretrain.engines.onnx.packages import require_runtime
from pretrain.errors import UserError

SCALE = "pretrain.loss_scale"  # the gradient graph's extra input: a float scalar
_PRODUCTS = {"MatMul", "FusedMatMul", "Gemm", "Conv", "ConvGrad"}
# The gradient builder reads these optional outputs.
_OUTPUT_COUNTS = {"LayerNormalization": 3, "SoftmaxCrossEntropyLoss": 2, "Dropout": 2}
# How many of an operator's first inputs carry a gradient, where that is not all of them.
_DIFFERENTIABLE = {
    **dict.fromkeys(["Shape", "Size", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "ArgMax"], 0),
    **dict.fromkeys(["Dropout", "Clip", "Pad", "Pow", "Resize", "SoftmaxCrossEntropyLoss"], 1),
    "BatchNormalization": 3,
}


def trainable_names(model: ModelProto, loss: str) -> list[str]:
    """The floating-point initializers that the loss has a gradient for."""
    reached = ancestry(model, [loss], lambda node: node.input[: _DIFFERENTIABLE.get(node.op_type)])
    floats = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
    return [weight.name for weight in model.graph.initializer if weight.name in reached and weight.data_type in floats]


def gradient_graph(model: ModelProto, loss: str, trainable: Collection[str]) -> ModelProto:
    """Adds the input SCALE, and for each trainable input `w` the output `w_grad`: the gradient of SCALE * loss."""
    runtime = require_runtime()
    model = copy.deepcopy(model)
    graph, scaled = model.graph, "pretrain.scaled_loss"
    graph.input.append(helper.make_tensor_value_info(SCALE, TensorProto.FLOAT, []))
    graph.output.append(helper.make_tensor_value_info(scaled, TensorProto.FLOAT, []))
    graph.initializer.append(helper.make_tensor("pretrain.scalar_shape", TensorProto.INT64, [0], []))
    graph.node.append(helper.make_node("Reshape", [loss, "pretrain.scalar_shape"], ["pretrain.scalar_loss"]))
    graph.node.append(helper.make_node("Mul", ["pretrain.scalar_loss", SCALE], [scaled]))
    for number, node in enumerate(graph.node):
        node.name = node.name or f"pretrain.{node.op_type}_{number}"
        node.output.extend(f"{node.name}:{i}" for i in range(len(node.output), _OUTPUT_COUNTS.get(node.op_type, 0)))
        if node.op_type == "Dropout":
            node.ClearField("attribute")  # a node with its own seed ignores onnxruntime.set_seed

    options = runtime.SessionOptions()
    options.log_severity_level = 3
    try:
        builder = runtime.capi._pybind_state.GradientGraphBuilder(
            model.SerializeToString(), {scaled}, set(trainable), scaled, options
        )
        builder.build()
    except Exception as error:  # the bindings' errors share no base class
        raise UserError(f"ONNX Runtime cannot differentiate this graph: {' '.join(str(error).split())}") from error
    model = onnx.load_from_string(builder.get_model())
    # The builder lists a gradient's terms in an order that changes between processes, which changes the rounding.
    producers = {name: (node.name, i) for node in model.graph.node for i, name in enumerate(node.output)}
    for node in model.graph.node:
        if node.op_type == "Sum":
            node.input[:] = sorted(node.input, key=lambda name: producers.get(name, (name, 0)))
    nodes = [
        new
        for node in map(copy.deepcopy, model.graph.node)
        for new in (_ordered_gather_gradient(node) if node.op_type == "GatherGrad" else [node])
    ]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def with_fp16_products(model: ModelProto) -> ModelProto:
    """Rounds the operands and results of matrix products to fp16 and multiplies in fp32, as tensor cores do."""
    model = copy.deepcopy(model)
    nodes: list[NodeProto] = []
    rounded: dict[str, str] = {}

    def add_rounding(source: str, target: str) -> None:
        nodes.append(helper.make_node("Cast", [source], [f"{target}:half"], to=TensorProto.FLOAT16))
        nodes.append(helper.make_node("Cast", [f"{target}:half"], [target], to=TensorProto.FLOAT))
        rounded[source] = rounded[target] = target

    for node in map(copy.deepcopy, model.graph.node):
        if node.op_type not in _PRODUCTS:
            nodes.append(node)
            continue
        for name in node.input:
            if name and name not in rounded:
                add_rounding(name, f"{name}:rounded")
        results = list(node.output)
        node.input[:] = [name and rounded[name] for name in node.input]
        node.output[:] = [name and f"{name}:exact" for name in results]
        nodes.append(node)
        for name in filter(None, results):
            add_rounding(f"{name}:exact", name)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _ordered_gather_gradient(node: NodeProto) -> list[NodeProto]:
    """GatherGrad's threads add under one lock in any order, which is slow and never repeats. This adds in order."""
    shape, indices, gradient = node.input
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
    nodes: list[NodeProto] = []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{node.name}:{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def ints(*values: int) -> str:
        return add("Constant", value=helper.make_tensor("", TensorProto.INT64, [len(values)], values))

    # Any table is [outer, size, inner], gathered along the middle.
    outer = add("ReduceProd", add("Concat", ints(1), add("Slice", shape, ints(0), ints(axis)), axis=0))
    size = add("Gather", shape, ints(axis))
    inner = add("Div", add("ReduceProd", shape), add("Mul", outer, size))
    rows = add("Reshape", gradient, add("Concat", outer, ints(-1), inner, axis=0))
    places = add("Expand", add("Reshape", indices, ints(1, -1, 1)), add("Shape", rows))
    whole = add("Concat", outer, size, inner, axis=0)
    table = add("GatherElementsGrad", rows, whole, places, axis=1, domain="com.microsoft")
    return [*nodes, helper.make_node("Reshape", [table, shape], node.output, node.name)]
