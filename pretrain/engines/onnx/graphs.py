"""Making and rewriting ONNX graphs. No function changes the graph that it is given."""

import copy
import io
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import onnx
import torch
from onnx import ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor, nn

OPSET = 17
_NEWEST_IR = 10  # that onnxruntime-training reads


def export(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    axes: Mapping[str, Mapping[int, str]],
    *,
    training: bool = True,
    opset: int = OPSET,
    weights_as_inputs: bool = False,
) -> ModelProto:
    """Trace the child `module.model` through `module`. Weights keep the child's names, and dropout stays."""
    stream = io.BytesIO()
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    devices = list({tensor.device for tensor in inputs.values() if tensor.is_cuda})
    # Tracing runs the module, which must not change running statistics or the random generator.
    with warnings.catch_warnings(), torch.random.fork_rng(devices):
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            stream,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=axes,
            opset_version=opset,
            training=torch.onnx.TrainingMode.TRAINING if training else torch.onnx.TrainingMode.EVAL,
            export_params=not weights_as_inputs,
            do_constant_folding=False,
            dynamo=False,
        )
    for buffer, before in buffers:
        buffer.copy_(before)

    model = onnx.load_from_string(stream.getvalue())
    weights = [*model.graph.initializer, *(value for value in model.graph.input if value.name not in inputs)]
    names = {weight.name: weight.name.removeprefix("model.") for weight in weights}
    for weight in weights:
        weight.name = names[weight.name]
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    # The exporter leaves the dropout inside scaled_dot_product_attention switched off.
    _switch_dropout(model, training, [node for node in model.graph.node if len(node.input) == 2])
    return model


def ancestry(model: ModelProto, outputs: Collection[str], follow: Callable[[NodeProto], Sequence[str]]) -> set[str]:
    """The names of all values that `outputs` come from, by the inputs that `follow` picks at each node."""
    producers = {name: node for node in model.graph.node for name in node.output if name}
    found, waiting = set(outputs), list(outputs)
    while waiting:
        if node := producers.get(waiting.pop()):
            new = set(follow(node)) - found - {""}
            found |= new
            waiting += new
    return found


def with_weights_as_inputs(model: ModelProto, names: Collection[str]) -> ModelProto:
    """The named initializers become inputs, so that a session can read them from torch's memory."""
    model = copy.deepcopy(model)
    model.ir_version = min(max(model.ir_version, 4), _NEWEST_IR)
    graph, declared = model.graph, {value.name for value in model.graph.input}
    for index, weight in reversed(list(enumerate(graph.initializer))):
        if weight.name in names:
            if weight.name not in declared:
                graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
            del graph.initializer[index]
    return copy.deepcopy(model)  # protobuf frees the deleted tensors only with the message that held them


def with_weights(model: ModelProto, weights: Mapping[str, Tensor]) -> ModelProto:
    """The inputs that `weights` names become initializers."""
    model = copy.deepcopy(model)
    for index, value in reversed(list(enumerate(model.graph.input))):
        if value.name in weights:
            model.graph.initializer.append(numpy_helper.from_array(weights[value.name].numpy(force=True), value.name))
            del model.graph.input[index]
    return model


def for_evaluation(model: ModelProto, outputs: Collection[str]) -> ModelProto:
    """Without dropout, and without the nodes and inputs that `outputs` do not need."""
    model = copy.deepcopy(model)
    graph = model.graph
    _switch_dropout(model, False, list(graph.node))
    needed = ancestry(model, outputs, _all_inputs)
    for index, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(node.output):
            del graph.node[index]
    for values, kept in ((graph.input, needed), (graph.initializer, needed), (graph.output, outputs)):
        for index, value in reversed(list(enumerate(values))):
            if value.name not in kept:
                del values[index]
    return model


def _all_inputs(node: NodeProto) -> list[str]:
    """The branches of an If or a Loop read outer values without naming them as inputs."""
    inner = [name for attribute in node.attribute for child in attribute.g.node for name in _all_inputs(child)]
    return [*node.input, *inner]


def _switch_dropout(model: ModelProto, on: bool, nodes: Sequence[NodeProto]) -> None:
    switch = f"pretrain.dropout_{'on' if on else 'off'}"
    # With fewer than two inputs a dropout is off already, or from before opset 12 and has no switch.
    dropouts = [node for node in nodes if node.op_type == "Dropout" and len(node.input) >= 2]
    for node in dropouts:
        node.input[2:] = [switch]
    if dropouts:
        value = numpy_helper.from_array(np.array(on))
        model.graph.node.insert(0, helper.make_node("Constant", [], [switch], switch, value=value))
