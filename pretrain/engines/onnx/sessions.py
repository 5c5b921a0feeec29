"""Forward and backward passes in ONNX Runtime, over weights that stay in torch's memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor

from pretrain.engines.onnx import gradients
from pretrain.engines.onnx.packages import require_runtime
from pretrain.errors import UserError
from pretrain.trainer.precision import Precision


@dataclass(frozen=True)
class SessionSettings:
    device: torch.device
    precision: Precision = "fp32"
    deterministic: bool = False
    options: Any = None  # an onnxruntime.SessionOptions, to use in place of ours
    provider_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.precision not in ("fp32", "fp16"):
            raise UserError(f"the ONNX Runtime engine cannot run {self.precision}: use fp32 or fp16")
        if self.provider not in require_runtime().get_available_providers():
            raise UserError(
                f"the installed onnxruntime-training cannot run on {self.device.type}: "
                "pass --device cpu, or use the torch engine"
            )
        if unknown := ", ".join(sorted(self.provider_options.keys() - {self.provider})):
            raise UserError(f"provider_options names {unknown}, but the graph runs on {self.provider}")

    @property
    def provider(self) -> str:
        return f"{self.device.type.upper()}ExecutionProvider"


class GraphSession:
    """Runs a graph on torch tensors, without copying its inputs."""

    def __init__(self, model: ModelProto, settings: SessionSettings) -> None:
        runtime, device, provider = require_runtime(), settings.device, settings.provider
        if (options := settings.options) is None:
            options = runtime.SessionOptions()
            options.log_severity_level = 4  # errors arrive as exceptions
            options.intra_op_num_threads = torch.get_num_threads()
            options.add_session_config_entry("session.force_spinning_stop", "1")  # the update needs the cores next
        options.use_deterministic_compute |= settings.deterministic
        if settings.precision == "fp16":
            model = gradients.with_fp16_products(model)
        own = {"device_id": device.index} if device.type == "cuda" else {}
        providers = [(provider, {**own, **settings.provider_options.get(provider, {})})]
        self._device = device
        self._session = runtime.InferenceSession(model.SerializeToString(), options, providers)
        self._inputs = [value.name for value in self._session.get_inputs()]

    def run(
        self, inputs: Mapping[str, Tensor], outputs: Sequence[str], into: Mapping[str, Tensor] | None = None
    ) -> list[Tensor]:
        """Returns `outputs` on the CPU, and writes those that `into` names over its tensors."""
        if missing := [name for name in self._inputs if name not in inputs]:
            raise RuntimeError(f"{', '.join(outputs)} cannot be computed without the input {', '.join(missing)}")
        binding = self._session.io_binding()
        alive = {name: inputs[name].contiguous() for name in self._inputs}
        for name, tensor in alive.items():
            binding.bind_input(name, *_memory(tensor))
        for name in outputs:
            binding.bind_output(name)
        for name, tensor in (into or {}).items():
            binding.bind_output(name, *_memory(tensor))
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # ONNX Runtime has a stream of its own
        self._session.run_with_iobinding(binding)
        return [torch.tensor(value.numpy()) for value in binding.get_outputs()[: len(outputs)]]


class GradientSession:
    """`model` takes `weights` as inputs. Those that require a gradient get one."""

    def __init__(self, model: ModelProto, loss: str, weights: Mapping[str, Tensor], settings: SessionSettings) -> None:
        self._weights = weights
        self._trainable = {name: weight for name, weight in weights.items() if weight.requires_grad}
        # ONNX Runtime overwrites its outputs, so it cannot write into the accumulated gradient.
        self._gradients = {f"{name}_grad": torch.empty_like(weight) for name, weight in self._trainable.items()}
        self._session = GraphSession(gradients.gradient_graph(model, loss, self._trainable), settings)
        self._set_seed = require_runtime().set_seed

    def backward(self, inputs: Mapping[str, Tensor], scale: float, outputs: Sequence[str]) -> list[Tensor]:
        """Add the gradient of `scale` times the loss to each `.grad`. Dropout follows torch's generator."""
        self._set_seed(int(torch.randint(2**31 - 1, ())))
        feed = {**self._weights, **inputs, gradients.SCALE: torch.tensor(scale, dtype=torch.float32)}
        results = self._session.run(feed, outputs, self._gradients)
        for weight, gradient in zip(self._trainable.values(), self._gradients.values(), strict=True):
            weight.grad = gradient.clone() if weight.grad is None else weight.grad.add_(gradient)
        return results


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
    return tensor.device.type, tensor.device.index or 0, dtype, list(tensor.shape), tensor.data_ptr()
