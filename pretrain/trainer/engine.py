"""An engine turns a micro-batch into loss and gradients. The trainer does the rest of the step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pretrain.trainer.precision import Precision, backward_context, forward_context

LossFunction = Callable[[Any, Any], Tensor]  # (model, micro-batch) -> scalar


class Engine(ABC):
    parts = 1  # how many terms the loss has

    @abstractmethod
    def backward(self, batch: Any, scale: float) -> Tensor:
        """Add the gradient of `scale` times the loss to each parameter's `.grad`, in place.

        Returns the loss's terms, unscaled and detached: [parts]. Dropout must follow torch's generator, which the
        trainer has seeded.
        """

    def start_step(self) -> None:
        """Called before a step's first micro-batch. The weights do not change from then until its update."""
        return

    def reset(self) -> None:
        """Drop recorded CUDA graphs, because the model's configuration or the micro-batch size has changed."""
        return

    def updating(self) -> AbstractContextManager[None]:
        """Entered around each update. It lets weights take another form for the optimizer than for the passes."""
        return nullcontext()

    def watch(
        self, parameters: Mapping[str, nn.Parameter], on_gradient: Callable[[str], None]
    ) -> list[RemovableHandle]:
        """Hooks that call `on_gradient` with a parameter's name as soon as `backward` has added its gradient.

        That may send the gradient to the other ranks, so nothing may add to it afterwards. The fused operations write
        `.grad` themselves; model/ops/reference.py says how they follow this rule.
        """
        return [
            parameter.register_post_accumulate_grad_hook(partial(lambda name, _: on_gradient(name), name))
            for name, parameter in parameters.items()
        ]


class LossFunctionEngine(Engine):
    """Any module and loss function, through torch's autograd."""

    def __init__(self, model: nn.Module, loss_fn: LossFunction, precision: Precision) -> None:
        self._model, self._loss_fn = model, loss_fn
        self._precision: Precision = precision
        self._device = next(model.parameters()).device

    def backward(self, batch: Any, scale: float) -> Tensor:
        with forward_context(self._precision, self._device):
            loss = self._loss_fn(self._model, batch).float()
        if loss.numel() != 1:
            raise ValueError(f"the loss function must return a scalar, not a tensor of shape {list(loss.shape)}")
        with backward_context(self._precision, self._device):
            (loss * scale).backward()
        return loss.detach().reshape(1)
