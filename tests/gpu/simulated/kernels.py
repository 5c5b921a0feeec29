"""Triton's launches. Its interpreter runs one program after another, which takes seconds for the smallest step.

Here every value of the interpreter has one more axis, the first, so that all programs of a grid run at once. Where
they would take different branches, their stores are undone and each side runs again alone. A load or store outside the
kernel's arguments is an error, and bf16 works, which it does not in the interpreter of Triton 3.7.
"""

import contextlib
import inspect
import types
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from tests.gpu.simulated.device import on_gpu, on_the_host, tensors_in

_AT_ONCE = 1056  # programs


class _Diverged(BaseException):
    """With each program's own value. It is no `Exception`, since the interpreter wraps those."""


def _agreed(values):
    if (values != values[0]).any():
        raise _Diverged(values)
    return values[0].item()


def _range(*bounds):
    """Programs may loop over different values, as long as they take the same number of turns."""
    if not any(isinstance(each, tl.tensor) for each in bounds):
        yield from range(*bounds)
        return
    start, stop, step = (interpreter.interpreter_semantic.to_tensor(each) for each in bounds)
    for turn in range(_agreed(np.maximum(0, -((start.handle.data - stop.handle.data) // step.handle.data)))):
        yield start + step * turn


def _as_fp32(handle):
    is_bf16 = handle.dtype.scalar == tl.bfloat16  # which the interpreter keeps as uint16
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if is_bf16 else handle.data.astype(np.float32)


class _Builder(interpreter.InterpreterBuilder):
    def create_get_program_id(self, axis):
        return TensorHandle(self.programs[:, axis], tl.int32)

    def create_make_range(self, kind, start, stop):
        return TensorHandle(np.arange(start, stop, dtype=np.int32)[None], tl.int32)

    def create_splat(self, kind, value):
        return self.create_broadcast(
            TensorHandle(value.data.reshape(-1, *[1] * len(kind.shape)), value.dtype), kind.shape
        )

    def create_broadcast(self, value, shape):
        return TensorHandle(np.broadcast_to(value.data, (len(value.data), *map(int, shape))), value.dtype.scalar)

    def create_expand_dims(self, value, axis):
        return super().create_expand_dims(value, axis + 1)

    def create_trans(self, value, order):
        return super().create_trans(value, [0, *(axis + 1 for axis in order)])

    def create_dot(self, a, b, total, *_):
        return TensorHandle(_as_fp32(a) @ _as_fp32(b) + total.data, tl.float32)

    def cast_impl(self, value, kind):
        if kind.scalar == tl.bfloat16:
            return TensorHandle(torch.from_numpy(_as_fp32(value)).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        if value.dtype.scalar == tl.bfloat16:
            value = TensorHandle(_as_fp32(value), tl.float32)
        return super().cast_impl(value, kind)

    def get_bf16(self, number):
        return self.cast_impl(self.get_fp32(number), tl.bfloat16)

    def create_masked_load(self, pointers, mask, other, *_):
        addresses, real = np.broadcast_arrays(pointers.data, mask.data)
        memory, places = self._locate(addresses[real], pointers)
        out = np.zeros(real.shape, memory.dtype) if other is None else np.broadcast_to(other.data, real.shape).copy()
        out[real] = memory[places]
        return TensorHandle(out, pointers.get_element_ty())

    def create_masked_store(self, pointers, values, mask, *_):
        addresses, real, data = np.broadcast_arrays(pointers.data, mask.data, values.data)
        memory, places = self._locate(addresses[real], pointers)
        self.overwritten.append((memory, places, memory[places]))
        memory[places] = data[real]

    def _locate(self, addresses, pointers):
        """The argument that holds these addresses, and their indices in it."""
        kind = interpreter._get_np_dtype(pointers.get_element_ty())
        if not len(addresses):
            return np.empty(0, kind), addresses.view(np.int64)
        low, high = addresses.min(), addresses.max()
        for start, memory in self.arguments:
            if start <= low and high < start + len(memory):
                return memory.view(kind), (addresses - start).view(np.int64) >> kind.itemsize.bit_length() - 1
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


class _Reduction(interpreter.ReduceOps):
    def apply_impl(self, values):
        (value,), known = values, {tl.standard._sum_combine: np.add, tl.standard._elementwise_max: np.fmax}
        axes = tuple(range(1, value.handle.data.ndim)) if self.axis is None else self.axis + 1
        data = known[self.combine_fn].reduce(value.handle.data, axes, keepdims=self.keep_dims)
        kind = tl.block_type(value.dtype, list(data.shape[1:])) if data.ndim > 1 else value.dtype
        return tl.tensor(TensorHandle(data, value.dtype), kind)


@contextlib.contextmanager
def whole_grids():
    """The interpreter prepares the language anew for each call of a helper. Here that is done once."""
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(tl.tensor, "__bool__", lambda self: bool(self.shape) or _agreed(self.handle.data != 0))
    scope.set_attr(tl.tensor, "__index__", lambda self: _agreed(self.handle.data))
    interpreter.interpreter_builder.__class__ = _Builder
    try:
        with mock.patch.multiple(interpreter, _patch_lang=lambda _: None, ReduceOps=_Reduction):
            yield
    finally:
        interpreter.interpreter_builder.__class__ = interpreter.InterpreterBuilder
        scope.restore()


def replacements(gpu):
    def launch(executor, *args, num_warps=None, num_stages=None, **kwargs):
        arguments = inspect.getcallargs(executor.fn, *args, **kwargs)
        if not all(map(on_gpu, tensors_in(*arguments.values()))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        gpu.counts["kernels"] += 1
        with on_the_host():
            if gpu.thread.graph:
                gpu.thread.graph.record(_run, executor, arguments)
            else:
                _run(executor, arguments)

    yield interpreter.GridExecutor, "__call__", launch


def _run(executor, arguments):
    builder, grid = interpreter.interpreter_builder, (*executor.grid, 1, 1)[:3]
    builder.set_grid_dim(*grid)
    builder.arguments = [(each.data_ptr(), _bytes(each)) for each in tensors_in(*arguments.values()) if each.numel()]
    values = {n: each if n in executor.constexprs else interpreter._implicit_cvt(each) for n, each in arguments.items()}
    kernel = types.FunctionType(executor.fn.__code__, executor.fn.__globals__ | {"range": _range})
    programs = np.indices(grid, np.int32).reshape(3, -1).T
    waiting = [programs[first : first + _AT_ONCE] for first in range(0, len(programs), _AT_ONCE)]
    try:
        while waiting:
            builder.programs, builder.overwritten = waiting.pop(), []
            try:
                with np.errstate(all="ignore"):
                    kernel(**values)
            except _Diverged as fork:
                for memory, places, old in reversed(builder.overwritten):
                    memory[places] = old
                waiting += [builder.programs[fork.args[0] == value] for value in np.unique(fork.args[0])]
    finally:
        builder.arguments = builder.overwritten = None  # they would keep the tensors alive


def _bytes(tensor):
    """From its first element to its last."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((extent,), (1,)).view(torch.uint8).numpy()
