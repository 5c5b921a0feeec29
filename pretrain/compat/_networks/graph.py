"""An ONNX graph with a loss among its outputs, run by ONNX Runtime."""

from collections.abc import Collection, Mapping, Sequence

import torch
from onnx import ModelProto, numpy_helper
from torch import Tensor, nn

from pretrain.compat._description import Description
from pretrain.compat._errors import Refused
from pretrain.compat._networks.network import Network
from pretrain.engines.onnx import gradients, graphs
from pretrain.engines.onnx.sessions import GradientSession, GraphSession, SessionSettings


class GraphNetwork(Network):
    def __init__(
        self, model: ModelProto, description: Description, frozen: Collection[str], settings: SessionSettings
    ) -> None:
        graph = model.graph
        if unknown := set(description.output_names) - {value.name for value in graph.output}:
            raise RuntimeError(f"the ONNX model has no output {', '.join(sorted(unknown))}")
        given = {*description.input_names, *(weight.name for weight in graph.initializer)}
        if unknown := {value.name for value in graph.input} - given:
            raise RuntimeError(f"the description lacks the ONNX model's input {', '.join(sorted(unknown))}")
        if any(node.op_type == "BatchNormalization" and len(node.output) > 1 for node in graph.node):
            raise Refused("an ONNX model's BatchNormalization statistics cannot be trained: pass the torch module")

        trainable = set(gradients.trainable_names(model, description.loss))
        self.weights, self.aliases = {}, {}
        for weight in graph.initializer:
            value = torch.tensor(numpy_helper.to_array(weight), device=settings.device)
            # Integers are shapes and indices, which the gradient builder must see as constants.
            if value.is_floating_point() or weight.name in frozen:
                self.weights[weight.name] = nn.Parameter(value, requires_grad=weight.name in trainable)
        self.freeze(frozen)
        self._graph = graphs.with_weights_as_inputs(model, self.weights)
        self._settings = settings
        if self.trainable:
            self._training = GradientSession(self._graph, description.loss, self.weights, settings)
        self._evaluations: dict[frozenset[str], GraphSession] = {}

    def backward(self, inputs: Mapping[str, Tensor], scale: float, fetches: Sequence[str]) -> list[Tensor]:
        return self._training.backward(inputs, scale, fetches)

    def evaluate(self, inputs: Mapping[str, Tensor], fetches: Sequence[str]) -> list[Tensor]:
        if (key := frozenset(fetches)) not in self._evaluations:
            self._evaluations[key] = GraphSession(graphs.for_evaluation(self._graph, key), self._settings)
        return self._evaluations[key].run({**self.weights, **inputs}, fetches)

    def to_onnx(self, opset: int) -> ModelProto:
        """A given graph keeps its own opset."""
        return graphs.with_weights(self._graph, self.weights)
