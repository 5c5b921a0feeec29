"""A model's described inputs and outputs, and the binding of a step's arguments to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain.compat._errors import require

Shape = list[int | str]


class Input(NamedTuple):
    name: str
    shape: Shape
    dtype: torch.dtype | None = None


class Output(NamedTuple):
    name: str
    shape: Shape
    is_loss: bool = False
    dtype: torch.dtype | None = None


@dataclass
class Description:
    inputs: list[Input]
    outputs: list[Output]

    @classmethod
    def from_dict(cls, described: Mapping[str, Any]) -> "Description":
        if described.keys() != {"inputs", "outputs"}:
            raise ValueError(f"Invalid model_desc: its keys must be 'inputs' and 'outputs', not {list(described)}")
        inputs = [Input(*entry) for entry in _checked(described, "inputs", {2}, "(name, shape)")]
        outputs = [Output(*entry) for entry in _checked(described, "outputs", {2, 3}, "(name, shape[, is_loss])")]
        if sum(output.is_loss for output in outputs) > 1:
            raise ValueError("Invalid model_desc: only one output can have is_loss set")
        return cls(inputs, outputs)

    @property
    def input_names(self) -> list[str]:
        return [entry.name for entry in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [entry.name for entry in self.outputs]

    @property
    def loss(self) -> str:
        losses = [entry.name for entry in self.outputs if entry.is_loss]
        require(losses, "model_desc marks no output as the loss: give one as (name, [], True)")
        return losses[0]

    def symbolic_axes(self) -> dict[str, dict[int, str]]:
        entries: list[Input | Output] = [*self.inputs, *self.outputs]
        return {
            entry.name: {axis: size for axis, size in enumerate(entry.shape) if isinstance(size, str)}
            for entry in entries
        }

    def symbol_sizes(self, inputs: Mapping[str, Tensor], *, strict: bool) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for name, shape, _ in self.inputs:
            for symbol, size in zip(shape, inputs[name].shape if name in inputs else (), strict=False):
                if isinstance(symbol, str) and sizes.setdefault(symbol, size) != size:
                    require(not strict, f"the axis '{symbol}' has size {sizes[symbol]}, but {size} in '{name}'")
        return sizes


def record_dtypes(entries: list[Any], tensors: Mapping[str, Tensor]) -> None:
    """Give described inputs or outputs the dtypes of the tensors of their names, in place."""
    entries[:] = [each._replace(dtype=tensors[each.name].dtype) if each.name in tensors else each for each in entries]


def bind(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any], *, complete: bool, spare: int = 0
) -> dict[str, Any]:
    """Positional arguments, or a sole list, fill `names` in order.

    Up to `spare` further positionals are ignored, as are keywords that are not among `names`.
    """
    if len(args) == 1 and isinstance(args[0], list):
        args = args[0]
    expected = f"this step takes {', '.join(names)}"
    require(len(args) <= len(names) + spare, f"{expected}, but got {len(args)} arguments")
    bound = dict(zip(names, args, strict=False))
    for name in names:
        if name in kwargs:
            require(name not in bound, f"{expected}, but got {name} both by position and by keyword")
            bound[name] = kwargs[name]
    missing = [name for name in names if name not in bound]
    require(not (complete and missing), f"{expected}, but got no {', '.join(missing)}")
    return bound


def _checked(described: Mapping[str, Any], key: str, lengths: set[int], form: str) -> list[Any]:
    entries = described[key]
    if not isinstance(entries, list) or not entries:
        raise ValueError(f"Invalid model_desc: '{key}' must be a list that is not empty")
    for entry in entries:
        if not (
            isinstance(entry, tuple)
            and len(entry) in lengths
            and all(isinstance(value, kind) for value, kind in zip(entry, (str, list, bool), strict=False))
            and all(isinstance(size, int | str) for size in entry[1])
        ):
            raise ValueError(
                f"Invalid model_desc: each of '{key}' must be a tuple {form}, "
                f"whose shape is a list of int and str, not {entry!r}"
            )
    if len({entry[0] for entry in entries}) < len(entries):
        raise ValueError(f"Invalid model_desc: two of '{key}' have the same name")
    return entries
