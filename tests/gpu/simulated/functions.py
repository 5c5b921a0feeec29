"""What Python code sees of a tensor on the device, and how one gets there and back."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tests.gpu.simulated.device import on_gpu, storage_of, tensors_in

_UNTOUCHED = {"__set__", "device", "_parse_to", "_has_compatible_shallow_copy_type", "untyped_storage"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_HALVES = (torch.float16, torch.bfloat16)
# CUDA's autocast runs these in fp32, and the CPU's does not.
_IN_FP32 = {
    "layer_norm", "group_norm", "softmax", "log_softmax", "softplus", "sum", "cumsum", "prod", "norm", "normalize",
    "exp", "expm1", "log", "log1p", "pow", "__pow__", "rsqrt", "reciprocal",
}  # fmt: skip


class Functions(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        if handler := getattr(self, f"_on_{name.strip('_')}", None):
            return handler(func, *args, **kwargs)
        return self._call(func, name, args, kwargs)

    def _call(self, func, name, args, kwargs):
        gpu = self._gpu
        there = any(map(on_gpu, tensors_in(args, list(kwargs.values()))))
        device = kwargs.get("device")
        if device is None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE  # inside `with device:`
        if device is not None and str(device) != "meta":
            there, kwargs["device"] = gpu.names_it(device), "cpu"
        for each in (*args, *kwargs.values()):
            if isinstance(each, torch._C.Generator) and getattr(each, "on_gpu", False) != there:
                raise RuntimeError(f"Expected a '{'cuda' if there else 'cpu'}' device type for generator in {name}")
        if there and name in _IN_FP32 and torch.is_autocast_enabled("cpu") and not kwargs.get("dtype"):
            args = [each.float() if getattr(each, "dtype", None) in _HALVES else each for each in args]
        pinned = kwargs.pop("pin_memory", False)
        if name in _FROM_DATA:
            with gpu.setting(is_moving=True):
                out = func(*args, **kwargs)
            out = self._move(out, there)
        else:
            with gpu.setting(makes_on_gpu=there):
                out = func(*args, **kwargs)
        if pinned:
            storage_of(out).is_locked = True
        return out

    def _move(self, tensor, there, dtype=None, non_blocking=False, copy=False):
        if there == on_gpu(tensor):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        self._gpu.transfer(tensor, non_blocking and there)
        with self._gpu.setting(is_moving=True):
            out = tensor.to(dtype or tensor.dtype, copy=True)
        return self._gpu.allocate(out) if there else out

    def _on_get(self, func, tensor, *rest):
        """Any property."""
        if func.__self__ in (Tensor.device, Tensor.is_cuda, Tensor.is_cpu) and on_gpu(tensor):
            return {Tensor.device: self._gpu.device, Tensor.is_cuda: True, Tensor.is_cpu: False}[func.__self__]
        return func(tensor, *rest)

    def _on_get_device(self, func, tensor):
        return self._gpu.index if on_gpu(tensor) else func(tensor)

    def _on_to(self, func, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if str(device) == "meta":
            return func(tensor, *args, **kwargs)
        if args and isinstance(args[0], Tensor):
            there = on_gpu(args[0])
        else:
            there = on_gpu(tensor) if device is None else self._gpu.names_it(device)
        return self._move(tensor, there, dtype, non_blocking, copy)

    def _on_type_as(self, func, tensor, other):
        return self._move(tensor, on_gpu(other), other.dtype)

    def _on_cuda(self, func, tensor, device=None, non_blocking=False):
        return self._move(tensor, self._gpu.names_it("cuda" if device is None else device), None, non_blocking)

    def _on_cpu(self, func, tensor):
        return self._move(tensor, False)

    def _on_pin_memory(self, func, tensor):
        if on_gpu(tensor):
            raise RuntimeError("cannot pin a CUDA tensor")
        storage_of(copy := tensor.clone()).is_locked = True
        return copy

    def _on_numpy(self, func, tensor, *args, **kwargs):
        if on_gpu(tensor) and not kwargs.get("force"):
            raise TypeError("can't convert a CUDA tensor to numpy. Use Tensor.cpu() to copy it to host memory first")
        return func(self._move(tensor, False), *args, **kwargs)

    _on_array = _on_numpy

    def _on_tolist(self, func, tensor):
        return func(self._move(tensor, False))

    def _on_deepcopy(self, func, tensor, memo):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad) if on_gpu(tensor) else func(tensor, memo)

    def _on_dropout(self, func, x, p=0.5, training=True, inplace=False):
        """CUDA keeps a mask of bytes for the backward pass, where a CPU keeps floats."""
        if on_gpu(x) and training and p and not inplace:
            return self._call(torch.native_dropout, "native_dropout", (x, p, True), {})[0]
        return func(x, p, training, inplace)
