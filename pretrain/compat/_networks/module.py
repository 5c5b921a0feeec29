"""A torch module and its loss function, run by autograd."""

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
from pretrain.compat._networks.borrowed import BorrowedModule
from pretrain.compat._networks.network import Network
from pretrain.engines.onnx.packages import require_onnx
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
        self._module = _Described(model, loss_fn, description, legacy)
        self._borrowed = BorrowedModule(self._module, device)
        self._checked_sources = False
        self._description, self._device = description, device
        self._precision: Precision = precision
        self._sample = _cloned(sample)
        self.weights, self.aliases = {}, {}
        first_names: dict[int, str] = {}
        with self._borrowed.in_use():
            state = self._module.state_dict(keep_vars=True)
        for key, tensor in state.items():
            name = key.removeprefix("model.")
            if first_names.setdefault(id(tensor), name) != name:
                self.aliases[name] = first_names[id(tensor)]
            elif isinstance(tensor, Tensor):
                self.weights[name] = self._borrowed.copies.get(tensor, tensor)

    def backward(self, inputs: Mapping[str, Tensor], scale: float, fetches: Sequence[str]) -> list[Tensor]:
        with torch.enable_grad(), self._borrowed.in_use():
            first_node = torch._C._autograd._get_sequence_nr()
            outputs = self._forward(inputs, training=True)
            loss = outputs[self._description.loss].float()
            if loss.numel() != 1:
                raise RuntimeError(f"the loss, '{self._description.loss}', has shape {list(loss.shape)}, not []")
            if not self._checked_sources:
                self._check_sources(loss, first_node)
            fetched = self._detached([outputs[name] for name in fetches])
            with backward_context(self._precision, self._device):
                (loss * scale).backward()
        return fetched

    @torch.no_grad()
    def evaluate(self, inputs: Mapping[str, Tensor], fetches: Sequence[str]) -> list[Tensor]:
        missing = [name for name in self._description.input_names if name not in inputs]
        if not missing:
            with self._borrowed.in_use():
                outputs = self._forward(inputs, training=False)
                return self._detached([outputs[name] for name in fetches])
        if self._description.loss not in fetches:
            if self._module.loss_fn is not None and missing == self._description.input_names[-1:]:
                with self._borrowed.in_use(), forward_context(self._precision, self._device):
                    result = self._module.eval().predict([inputs[name].clone() for name in self._module.names])
                    outputs = dict(zip(self._description.output_names[1:], _tensors(result), strict=False))
                    return self._detached([outputs[name] for name in fetches])
            # Only a run can show whether `forward` needs an input: it does not if two dummies give equal results.
            first, second = (self.evaluate({**inputs, **self._dummies(inputs, fill)}, fetches) for fill in (0, 1))
            if all(a.allclose(b, equal_nan=True) for a, b in zip(first, second, strict=True)):
                return first
        raise RuntimeError(f"{', '.join(fetches)} cannot be computed without the input {', '.join(missing)}")

    def to_onnx(self, opset: int, training: bool = True) -> "ModelProto":
        require_onnx("exporting a module")
        from pretrain.compat._networks.old_opsets import attention_operators
        from pretrain.engines.onnx.graphs import export

        described = self._description
        sample = {name: self._sample[name].clone() for name in described.input_names if name in self._sample}
        require(len(sample) == len(described.inputs), "an export needs a first step that had all the inputs")
        with self._borrowed.in_use(), attention_operators(opset):
            axes = described.symbolic_axes()
            return export(self._module, sample, described.output_names, axes, training=training, opset=opset)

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
        with torch.no_grad(), self._borrowed.in_use():
            inputs = [self._sample[name].clone() for name in self._description.input_names]
            expected = self._detached(self._module.eval()(*inputs))
        for name, ours, theirs in zip(self._description.output_names, expected, found, strict=True):
            message = f"check_model_export: the exported graph's '{name}' is not the module's"
            np.testing.assert_allclose(theirs, ours.numpy(force=True), rtol=1e-2, atol=1e-6, err_msg=message)

    def recompute_layers(self, count: int, option: str) -> None:
        """Run the first `count` layers of each stack, or all for 0, again in the backward pass, to save memory."""
        with self._borrowed.in_use():
            stacks = _layer_stacks(self._module)
            if not stacks:
                raise Refused(f"{option} needs a model that keeps its layers in an nn.ModuleList")
            for stack in stacks:
                for layer in list(stack)[: count or None]:
                    layer.forward = functools.partial(_recomputed, layer.forward)

    def _forward(self, inputs: Mapping[str, Tensor], training: bool) -> dict[str, Tensor]:
        self._module.train(training)
        with forward_context(self._precision, self._device):
            # The module may change its inputs in place, and the program's batch must not change.
            outputs = self._module(*(inputs[name].clone() for name in self._description.input_names))
        if len(inputs) > len(self._sample):
            self._sample = _cloned(inputs)
        return dict(zip(self._description.output_names, outputs, strict=True))

    def _detached(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """An output that is a weight, or a view of one, is copied, or later steps would change it."""
        copies = self._borrowed.copies.values()
        ours = {copy.untyped_storage().data_ptr() for copy in copies if copy.layout == torch.strided}
        detached = [output.detach() for output in outputs]
        return [each.clone() if each.untyped_storage().data_ptr() in ours else each for each in detached]

    def _check_sources(self, loss: Tensor, first_node: int) -> None:
        """Warn of tensors in the loss that require a gradient but are not trained. ONNX Runtime refused them."""
        self._checked_sources = True
        weights = set(self.weights.values())
        waiting: list[Any] = [loss.grad_fn]
        seen, faults = {None}, set()
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            if hasattr(node, "variable"):
                if self._borrowed.copies.get(node.variable) not in weights:
                    shape = list(node.variable.shape)
                    faults.add(f"a tensor of shape {shape} that is no parameter of the model, and is not trained")
            elif node._sequence_nr() < first_node:
                faults.add("a tensor that was computed before the step, and does not follow the trained weights")
            else:
                waiting += [source for source, _ in node.next_functions]
        if faults:
            warn(f"the loss depends on {min(faults)}: register it or compute it in forward, or else detach it")

    def _dummies(self, inputs: Mapping[str, Tensor], fill: int) -> dict[str, Tensor]:
        sizes = self._description.symbol_sizes(self._sample, strict=False)
        sizes |= self._description.symbol_sizes(inputs, strict=False)
        dummies = {}
        for name, shape, _ in self._description.inputs:
            if name not in inputs:
                require(name in self._sample, f"'{name}' can be left out only after a step that had it")
                like = self._sample[name]
                axes = [
                    sizes[axis] if isinstance(axis, str) else size
                    for axis, size in zip(shape, like.shape, strict=False)
                ]
                dummies[name] = like.new_full(axes, fill)
        return dummies


def _cloned(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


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
