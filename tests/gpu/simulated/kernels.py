"""Triton's launches. Its interpreter runs one program after another, which takes ten seconds for the smallest step.

Here all programs of a grid run at once. Where they would take different paths, their stores are undone and each side
runs again alone. Triton's front end goes through each path once, and later launches repeat the operations it asked for.
"""

import contextlib
import dataclasses
import inspect
import types
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from tests.gpu.simulated.device import on_gpu, on_the_host, tensors_in
from tests.gpu.simulated.grids import Diverged, GridBuilder

_AT_ONCE = 1056  # programs
_builder = GridBuilder()
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)  # as in compiled kernels
_paths = {}  # by a kernel's variant and its first decisions


class _Slot(int):
    """Stands for a value that differs between launches."""


class _Path:
    """One way through a kernel. While that is traced, this object stands between the front end and the builder."""

    def __init__(self, inputs):
        self.steps, self.decisions, self._values = [], (), list(inputs)
        self._slots = {id(value): _Slot(number) for number, value in enumerate(inputs)}

    def __getattr__(self, name):
        operation = getattr(_builder, name)
        if name != "agreed" and not name.startswith("create_"):
            return operation

        def traced(*args):
            result, slots = operation(*args), [self._slots.get(id(each), each) for each in args]
            if "program" in name or any(isinstance(each, _Slot) for each in slots):
                self.steps.append((operation, slots, []))
                self.decisions += (result,) * (name == "agreed")
                if isinstance(result, TensorHandle):
                    self._slots[id(result)] = _Slot(len(self._values))
                self._values.append(result)
            return result

        return traced

    def finish(self):
        """Notes at which step each value is last read, so that it can be freed."""
        last_readers = {each: done for _, slots, done in self.steps for each in slots if isinstance(each, _Slot)}
        for slot, done in last_readers.items():
            done.append(slot)
        self._values = self._slots = None

    def follow(self, inputs):
        """Returns None at its end, or the decisions so far if the last is another than it took."""
        values, decisions = list(inputs), ()
        for operation, slots, done in self.steps:
            values.append(operation(*[values[each] if type(each) is _Slot else each for each in slots]))
            for slot in done:
                values[slot] = None
            if isinstance(values[-1], int):
                decisions += (values[-1],)
                if decisions != self.decisions[: len(decisions)]:
                    return decisions
        return None


class _Reduction(interpreter.ReduceOps):
    def apply_impl(self, values):
        (value,), known = values, {tl.standard._sum_combine: np.add, tl.standard._elementwise_max: np.fmax}
        axes = tuple(range(1, value.handle.data.ndim)) if self.axis is None else self.axis + 1
        out = _front_end().builder.create_reduce(value.handle, known[self.combine_fn], axes, self.keep_dims)
        return tl.tensor(
            out, tl.block_type(value.dtype, list(out.data.shape[1:])) if out.data.ndim > 1 else value.dtype
        )


def _front_end():
    return interpreter.interpreter_semantic


def _range(*bounds):
    """Programs may loop over different values, as long as they take the same number of turns."""
    if not any(isinstance(each, tl.tensor) for each in bounds):
        return range(*bounds)
    start, stop, step = map(_front_end().to_tensor, bounds)
    return (start + step * turn for turn in range((stop - start + step - 1) // step))


@contextlib.contextmanager
def _tracing(path):
    """The interpreter prepares the language anew for each call of a helper. Here that is done once."""
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(tl.tensor, "__bool__", lambda self: bool(self.shape) or bool(path.agreed(self.handle)))
    scope.set_attr(tl.tensor, "__index__", lambda self: path.agreed(self.handle))
    scope.set_attr(_front_end(), "builder", path)
    try:
        with mock.patch.multiple(interpreter, _patch_lang=lambda _: None, ReduceOps=_Reduction):
            yield
    finally:
        scope.restore()


def _run_together(function, values):
    """The builder's programs, which must all take one path."""
    inputs = [each.handle for each in values.values() if isinstance(each, tl.tensor)]
    variant = function, *(str(each.type) if isinstance(each, tl.tensor) else each for each in values.values())
    decisions = ()
    while path := _paths.get((variant, decisions)):
        if (decisions := path.follow(inputs)) is None:
            return
        _builder.undo_stores()
    with _tracing(path := _Path(inputs)):
        types.FunctionType(function.__code__, function.__globals__ | {"range": _range})(**values)
    path.finish()
    for count in range(len(path.decisions) + 1):
        _paths.setdefault((variant, path.decisions[:count]), path)


def _run(executor, arguments):
    grid = (*executor.grid, 1, 1)[:3]
    _builder.set_grid_dim(*grid)
    _builder.arguments = [(each.data_ptr(), _bytes(each)) for each in tensors_in(*arguments.values()) if each.numel()]
    values = {n: each if n in executor.constexprs else interpreter._implicit_cvt(each) for n, each in arguments.items()}
    programs = np.indices(grid, np.int32).reshape(3, -1).T
    waiting = [programs[first : first + _AT_ONCE] for first in range(0, len(programs), _AT_ONCE)]
    try:
        while waiting:
            _builder.programs, _builder.overwritten = waiting.pop(), []
            try:
                with np.errstate(all="ignore"):
                    _run_together(executor.fn, values)
            except Diverged as fork:
                _builder.undo_stores()
                waiting += [_builder.programs[fork.args[0] == value] for value in np.unique(fork.args[0])]
    finally:
        _builder.arguments = _builder.overwritten = None  # they would keep the tensors alive


def _bytes(tensor):
    """From its first element to its last."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((extent,), (1,)).view(torch.uint8).numpy()


def replacements(gpu):
    def launch(executor, *args, num_warps=None, num_stages=None, **kwargs):
        arguments = inspect.getcallargs(executor.fn, *args, **kwargs)
        if not all(map(on_gpu, tensors_in(*arguments.values()))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        gpu.counts["kernels"] += 1
        with on_the_host():
            gpu.launch(tensors_in(*arguments.values()))
            if gpu.thread.graph:
                gpu.thread.graph.record(_run, executor, arguments)
            else:
                _run(executor, arguments)

    kinds, kind_of = {}, interpreter._get_np_dtype  # which builds a table at each call
    yield interpreter, "_get_np_dtype", lambda kind: kinds.get(kind.name) or kinds.setdefault(kind.name, kind_of(kind))
    yield interpreter.GridExecutor, "__call__", launch
