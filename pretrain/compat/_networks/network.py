"""What a trainer needs from its model, be that a torch module or an ONNX graph."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from onnx import ModelProto


class Network(ABC):
    """Holds its own copy of the weights. Steps return the outputs that `fetches` names, detached."""

    weights: dict[str, Tensor]  # each once, buffers included; the trainable ones require a gradient
    aliases: dict[str, str]  # the other names of tied weights

    @abstractmethod
    def backward(self, inputs: Mapping[str, Tensor], scale: float, fetches: Sequence[str]) -> list[Tensor]:
        """Add the gradient of `scale` times the loss to each trainable weight's `.grad`."""

    @abstractmethod
    def evaluate(self, inputs: Mapping[str, Tensor], fetches: Sequence[str]) -> list[Tensor]:
        """Without dropout. Inputs that `fetches` do not need may be absent."""

    @abstractmethod
    def to_onnx(self, opset: int) -> "ModelProto":
        """The forward pass and the loss, with the current weights."""

    @property
    def trainable(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.weights.items() if weight.requires_grad}

    def freeze(self, names: Collection[str]) -> None:
        if unknown := [name for name in names if self.aliases.get(name, name) not in self.weights]:
            raise RuntimeError(f"frozen_weights names weights that the model does not have: {', '.join(unknown)}")
        for name in names:
            self.weights[self.aliases.get(name, name)].requires_grad_(False)
