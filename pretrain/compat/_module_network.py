"""A torch module and its loss function, run by autograd."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrain.compat._description import Description
from pretrain.compat._errors import Refused, require, warn
from pretrain.compat._network import Network
from pretrain.trainer.onnx_packages import require_onnx
from pretrain.trainer.precision import Precision, backward_context, forward_context

if TYPE_CHECKING:
    from onnx import ModelProto

LossFunction = Callable[[Any, Any], Tensor]  # (prediction, label) -> scalar


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters


class _Described(nn.Module):
    """Takes the described inputs in order, and returns the described outputs in order."""

    def __init__(self, model: nn.Module, loss_fn: LossFunction | None, description: Description, legacy: bool) -> None:
        super().__init__()
        self.model, self.loss_fn = model, loss_fn
        self.names = description.input_names if loss_fn is None else description.input_names[:-1]
        self.outputs = description.output_names
        parameters = parameters_of(model)
        self.keywords = [name for name in self.names if name in parameters]
        if legacy:
            if not len(self.keywords) == len(self.names) < len(parameters):
                self.keywords = []
        elif self.keywords and any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            self.keywords = self.names
        elif self.keywords and (unused := [name for name in self.names if name not in parameters]):
            warn(f"the model's forward has no parameter {', '.join(unused)}, so that input is not used")

    def predict(self, inputs: Sequence[Tensor]) -> Any:
        named = dict(zip(self.names, inputs, strict=False))
        if self.keywords:
            return self.model(**{name: named[name] for name in self.keywords})
        return self.model(*named.values())

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        result = self.predict(inputs)
        tensors = _tensors(result if self.loss_fn is None else (self.loss_fn(result, inputs[-1]), result))
        if len(tensors) < len(self.outputs):
            raise RuntimeError(f"the model returns {len(tensors)} tensors, but its description lists {self.outputs}")
        return tuple(tensors[: len(self.outputs)])


class ModuleNetwork(Network):
    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction | None,
        description: Description,
        sample: Mapping[str, Tensor],
        device: torch.device,
        precision: Precision,
        legacy: bool,
    ) -> None:
        model, loss_fn = (
            copy.deepcopy((model, loss_fn))
            if isinstance(loss_fn, nn.Module)
            else (
                copy.deepcopy(model),
                loss_fn,
            )
        )
        self._module = _Described(model, loss_fn, description, legacy).to(device)
        self._description, self._device = description, device
        self._precision: Precision = precision
        self._sample = {name: tensor.clone() for name, tensor in sample.items()}
        self.weights, self.aliases = {}, {}
        first_names: dict[int, str] = {}
        for key, tensor in self._module.state_dict(keep_vars=True).items():
            name = key.removeprefix("model.")
            if first_names.setdefault(id(tensor), name) != name:
                self.aliases[name] = first_names[id(tensor)]
            elif isinstance(tensor, Tensor):
                self.weights[name] = tensor

    def backward(self, inputs: Mapping[str, Tensor], scale: float, fetches: Sequence[str]) -> list[Tensor]:
        with torch.enable_grad():
            outputs = self._forward(inputs, training=True)
            loss = outputs[self._description.loss].float()
            if loss.numel() != 1:
                raise RuntimeError(f"the loss, '{self._description.loss}', has shape {list(loss.shape)}, not []")
            with backward_context(self._precision, self._device):
                (loss * scale).backward()
        return [outputs[name].detach() for name in fetches]

    @torch.no_grad()
    def evaluate(self, inputs: Mapping[str, Tensor], fetches: Sequence[str]) -> list[Tensor]:
        missing = [name for name in self._description.input_names if name not in inputs]
        if not missing:
            outputs = self._forward(inputs, training=False)
            return [outputs[name] for name in fetches]
        if self._description.loss not in fetches:
            if self._module.loss_fn is not None and missing == self._description.input_names[-1:]:
                with forward_context(self._precision, self._device):
                    result = self._module.eval().predict([inputs[name] for name in self._module.names])
                outputs = dict(zip(self._description.output_names[1:], _tensors(result), strict=False))
                return [outputs[name] for name in fetches]
            # Only a run can show whether `forward` needs an input: it does not if two stand-ins give one result.
            first, second = (self.evaluate({**inputs, **self._stand_ins(inputs, fill)}, fetches) for fill in (0, 1))
            if all(a.allclose(b, equal_nan=True) for a, b in zip(first, second, strict=True)):
                return first
        raise RuntimeError(f"{', '.join(fetches)} cannot be computed without the input {', '.join(missing)}")

    def to_onnx(self, opset: int, training: bool = True) -> "ModelProto":
        require_onnx("exporting a module")
        from pretrain.trainer.onnx_graph import export

        described = self._description
        sample = {name: self._sample[name] for name in described.input_names if name in self._sample}
        require(len(sample) == len(described.inputs), "an export needs a first step that had all the inputs")
        return export(
            self._module, sample, described.output_names, described.symbolic_axes(), training=training, opset=opset
        )

    def check_export(self, opset: int) -> None:
        """Raises AssertionError if the exported graph computes something else than the module."""
        graph = self.to_onnx(opset, training=False)
        try:
            from onnxruntime import InferenceSession

            session = InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
        except ImportError:
            from onnx.reference import ReferenceEvaluator

            session = ReferenceEvaluator(graph)
        found = session.run(
            None, {value.name: self._sample[value.name].numpy(force=True) for value in graph.graph.input}
        )
        with torch.no_grad():
            expected = self._module.eval()(*(self._sample[name] for name in self._description.input_names))
        for name, ours, theirs in zip(self._description.output_names, expected, found, strict=True):
            message = f"check_model_export: the exported graph's '{name}' is not the module's"
            np.testing.assert_allclose(theirs, ours.numpy(force=True), rtol=1e-2, atol=1e-6, err_msg=message)

    def recompute_layers(self, count: int, option: str) -> None:
        """Run the first `count` layers of each stack, or all for 0, again in the backward pass, to save memory."""
        stacks = _layer_stacks(self._module)
        if not stacks:
            raise Refused(f"{option} needs a model that keeps its layers in an nn.ModuleList")
        for stack in stacks:
            for layer in list(stack)[: count or None]:
                layer.forward = functools.partial(_recomputed, layer.forward)

    def _forward(self, inputs: Mapping[str, Tensor], training: bool) -> dict[str, Tensor]:
        self._module.train(training)
        with forward_context(self._precision, self._device):
            outputs = self._module(*(inputs[name] for name in self._description.input_names))
        if len(inputs) > len(self._sample):
            self._sample = {name: tensor.clone() for name, tensor in inputs.items()}
        return dict(zip(self._description.output_names, outputs, strict=True))

    def _stand_ins(self, inputs: Mapping[str, Tensor], fill: int) -> dict[str, Tensor]:
        sizes = self._description.symbol_sizes(self._sample, strict=False)
        sizes |= self._description.symbol_sizes(inputs, strict=False)
        stand_ins = {}
        for name, shape, _ in self._description.inputs:
            if name not in inputs:
                require(name in self._sample, f"'{name}' can be left out only after a step that had it")
                like = self._sample[name]
                axes = [
                    sizes[axis] if isinstance(axis, str) else size
                    for axis, size in zip(shape, like.shape, strict=False)
                ]
                stand_ins[name] = like.new_full(axes, fill)
        return stand_ins


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _layer_stacks(module: nn.Module) -> list[nn.ModuleList]:
    if isinstance(module, nn.ModuleList):
        return [module]
    return [stack for child in module.children() for stack in _layer_stacks(child)]


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.onnx.is_in_onnx_export():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
