"""The trainer's own weights and attributes for a module that belongs to the program.

A deep copy of the module will not do. Closures, bound methods and hooks would still point at the original, so
gradients would miss the copy, and a module with a lock or a file cannot be copied at all. The trainer therefore runs
the program's own objects, and puts its state into them for the length of a step.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# Where a module keeps its parameters, buffers, children and hooks.
_REGISTRIES = {name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)}


class BorrowedModule:
    """From its construction on, neither the trainer nor the program sees what the other does to `module`."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._attributes = [(each, _copy_of_attributes(each)) for each in module.modules()]
        self._slots = [
            (registry, name, tensor)
            for _, attributes in self._attributes
            for registry in (attributes["_parameters"], attributes["_buffers"])
            for name, tensor in registry.items()
            if tensor is not None
        ]
        places = {tensor: device for _, _, tensor in self._slots}
        for _, attributes in self._attributes:
            for value in attributes.values():
                if isinstance(value, Tensor):
                    places.setdefault(value, value.device)
        # For each of the program's tensors, the trainer's. A non-leaf tensor is computed, and gets no copy.
        self.copies: dict[Tensor, Tensor] = {
            tensor: nn.Parameter(tensor.detach().to(place, copy=True), tensor.requires_grad)
            for tensor, place in places.items()
            if tensor.is_leaf
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside, the module has the trainer's state, and gradients go to the trainer's tensors."""
        with ExitStack() as stack:
            for module, attributes in self._attributes:
                stack.callback(_set_attributes, module, vars(module), module.training)
                object.__setattr__(module, "__dict__", attributes)
            for tensor, copy in self.copies.items():
                stack.callback(_set_contents, tensor, tensor.data, tensor.requires_grad, tensor.grad)
                _set_contents(tensor, copy.data, copy.requires_grad, copy.grad)
                if copy.requires_grad:
                    stack.enter_context(_hooks_of(copy, on=tensor))
            yield
            self._keep_assignments()

    def _keep_assignments(self) -> None:
        """A `forward` may have given a buffer, or a tensor's `.data`, a new value in new memory."""
        for registry, name, tensor in self._slots:
            if name in registry and (assigned := registry[name]) is not tensor and assigned is not None:
                tensor.data, registry[name] = assigned.detach(), tensor
        for tensor, copy in self.copies.items():
            if tensor.layout == torch.strided and not tensor.is_set_to(copy):
                if copy.requires_grad:
                    copy.data.copy_(tensor.data)  # it must stay in the optimizer's buffer
                else:
                    copy.data = tensor.data.clone()


def _copy_of_attributes(module: nn.Module) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        name: value.copy() if name in _REGISTRIES and isinstance(value, dict | set) else value
        for name, value in vars(module).items()
    }
    for name, buffer in attributes["_buffers"].items():
        if buffer is not None and buffer.requires_grad:  # such as `weight.clone()`; buffers are never trained
            attributes["_buffers"][name] = buffer.detach()
    return attributes


def _set_attributes(module: nn.Module, attributes: dict[str, Any], training: bool) -> None:
    object.__setattr__(module, "__dict__", attributes)
    module.training = training  # a scripted module keeps it elsewhere


def _set_contents(tensor: Tensor, data: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    tensor.grad = None
    tensor.data = data
    tensor.requires_grad = requires_grad
    tensor.grad = grad


@contextmanager
def _hooks_of(copy: Tensor, on: Tensor) -> Iterator[None]:
    """The trainer's hooks start the allreduce. The program's gradient hooks are not called, as under ONNX Runtime."""
    theirs = [(hooks, dict(hooks)) for hooks in (on._backward_hooks, on._post_accumulate_grad_hooks) if hooks]
    for hooks, _ in theirs:
        hooks.clear()
    ours = [on.register_post_accumulate_grad_hook(hook) for hook in (copy._post_accumulate_grad_hooks or {}).values()]
    try:
        yield
    finally:
        for handle in ours:
            handle.remove()
        for hooks, entries in theirs:
            hooks.update(entries)
