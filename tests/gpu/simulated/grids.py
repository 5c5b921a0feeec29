"""The operations of Triton's interpreter, for many programs at once: every value has one more axis, the first.

A load or store outside the kernel's arguments is an error. bf16 works, which it does not in Triton 3.7's interpreter.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle


class Diverged(BaseException):
    """The programs would take different paths. It is no `Exception`, since the interpreter wraps those."""


def _as_fp32(handle):
    is_bf16 = handle.dtype.scalar == tl.bfloat16  # which the interpreter keeps as uint16
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if is_bf16 else handle.data.astype(np.float32)


class GridBuilder(interpreter.InterpreterBuilder):
    """`arguments` are each tensor's address and bytes, and `programs` is [programs, 3]."""

    arguments = programs = overwritten = None

    def agreed(self, value):
        """The number that a branch or a loop depends on."""
        if (value.data != value.data[0]).any():
            raise Diverged(value.data)
        return value.data[0].item()

    def undo_stores(self):
        while self.overwritten:
            memory, places, old = self.overwritten.pop()
            memory[places] = old

    def create_reduce(self, value, operation, axes, keep):
        return TensorHandle(operation.reduce(value.data, axes, keepdims=keep), value.dtype)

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
