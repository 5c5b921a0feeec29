"""The engine that trains an objective in ONNX Runtime."""

import numpy as np
import torch
from torch import Tensor

from pretrain.data import Batch
from pretrain.engines.onnx.packages import require_runtime
from pretrain.objectives import Objective
from pretrain.objectives.objective import Weighted
from pretrain.trainer.engine import Engine
from pretrain.trainer.precision import Precision


class OnnxEngine(Engine):
    def __init__(self, objective: Objective, precision: Precision) -> None:
        """Make it once the frozen weights and the thread count are set."""
        self.parts, self._device, self._module = len(objective.loss_names), objective.device, objective.traceable()
        require_runtime("--engine onnxruntime")
        from pretrain.engines.onnx.graphs import export
        from pretrain.engines.onnx.sessions import GradientSession, SessionSettings

        settings = SessionSettings(self._device, precision, torch.are_deterministic_algorithms_enabled())
        two = np.arange(2)
        sample = Weighted(Batch(two, two * 0, two * 0, np.arange(3), two, two, two), (1.0,) * self.parts)
        graph = export(
            self._module, self._module.inputs(sample), ["loss", "parts"], self._module.axes, weights_as_inputs=True
        )
        used = {value.name for value in graph.graph.input}
        weights = {name: weight for name, weight in objective.model.named_parameters() if name in used}
        self._session = GradientSession(graph, "loss", weights, settings)

    def backward(self, batch: Weighted, scale: float) -> Tensor:
        return self._session.backward(self._module.inputs(batch), scale, ["parts"])[0].to(self._device)
