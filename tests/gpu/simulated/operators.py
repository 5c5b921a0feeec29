"""What the device does with each of torch's operators, in the backward pass too."""

import contextlib
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.simulated.device import on_gpu, storage_of, tensors_in

aten = torch.ops.aten
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
_UNSET = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_COPIES = {aten.copy_, aten._foreach_copy_}
_INDEXED = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs their result, or its size.
_WAITING = {
    aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose, aten.nonzero, aten.masked_select,
    aten.bincount, aten._unique2, aten.unique_dim, aten.unique_consecutive,
}  # fmt: skip


class Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func, args, kwargs):
        gpu, inputs = self._gpu, list(tensors_in(args, list(kwargs.values())))
        there = any(map(on_gpu, inputs))
        if not inputs or (func.overloadpacket is not aten._to_copy and "device" in kwargs):
            there = gpu.thread.makes_on_gpu
        if not there or gpu.thread.is_moving or func.is_view or func.namespace != "aten":
            return func(*args, **kwargs)

        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        outputs = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
        written = list(tensors_in(*map(given.get, outputs)))
        if "device" not in kwargs and func.overloadpacket is not aten._has_compatible_shallow_copy_type:
            self._check_places(func, given, inputs, written)
        if func.overloadpacket in _WAITING or (func is aten.repeat_interleave.Tensor and "output_size" not in kwargs):
            gpu.wait(func.overloadpacket.__name__)
        if func.overloadpacket is aten.native_layer_norm and len({each.dtype for each in inputs}) > 1:
            raise RuntimeError("CUDA's layer_norm takes an input and weights of one type")

        if graph := gpu.thread.graph:
            graph.protect(written)
        out = _compute(gpu, func, *args, **kwargs)
        old = [storage_of(each) for each in inputs]
        new = {n: each for n, each in enumerate(tensors_in(out)) if all(storage_of(each) is not it for it in old)}
        for each in new.values():
            gpu.allocate(each)
            if func.overloadpacket in _UNSET and each.is_floating_point():
                each.fill_(torch.nan)  # so that reading it shows
        if (new or written) and func.overloadpacket not in _UNSET and torch.Tag.inplace_view not in func.tags:
            self._count(func, inputs, written, list(new.values()))
            if graph:
                graph.record(partial(_again, gpu, func), args, kwargs, new)
        return out

    def _count(self, func, inputs, written, new):
        """An operator counts as one launch, even one on lists of tensors."""
        self._gpu.launch(each for each in (*inputs, *new) if each.layout == torch.strided)
        if func.overloadpacket in {*_COPIES, aten._to_copy}:
            for source, copy in zip(inputs[len(written) :], written or new, strict=True):
                if source.dtype == torch.float32 and copy.itemsize == 2:
                    self._gpu.casts[source.data_ptr()] += 1

    def _check_places(self, func, given, inputs, written):
        """CUDA reads a host tensor of no dimensions as a number. Otherwise only copies and indexing take one."""
        packet = func.overloadpacket
        hosts = [each for each in inputs if not on_gpu(each) and (each.ndim or any(each is it for it in written))]
        if packet in _COPIES:
            for each in hosts:
                self._gpu.transfer(each, given.get("non_blocking"))
            return
        if packet in _INDEXED and on_gpu(given["self"]):
            for index in tensors_in(given["indices"]):
                if index.dtype == torch.bool or (index.ndim and not on_gpu(index)):
                    self._gpu.wait("an index that is a mask, or is on the host")
                hosts = [each for each in hosts if each is not index]
        if hosts:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda and cpu ({func})")


def _compute(gpu, func, /, *args, **kwargs):
    if func.overloadpacket in _PRODUCTS:
        return _product(func, *args, **kwargs)
    draws = torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None
    with gpu.drawing() if draws else contextlib.nullcontext():
        return func(*args, **kwargs)


def _product(func, *args, out=None, **factors):
    """Tensor cores add up in fp32. A last argument may name the type of the result."""
    operands = list(tensors_in(args))
    named = args[-1] if isinstance(args[-1], torch.dtype) else None
    if len({each.dtype for each in (operands[-2:] if named else operands)}) > 1:
        raise RuntimeError(f"{func} got operands of different types")
    wide = [each.float() if each.itemsize == 2 else each for each in operands]
    result = func.overloadpacket.default(*wide, **factors)
    return result.to(named or operands[-1].dtype) if out is None else out.copy_(result)


def _again(gpu, func, args, kwargs, places):
    results = list(tensors_in(_compute(gpu, func, *args, **kwargs)))
    for number, place in places.items():
        place.copy_(results[number])
