"""The device's state. Tensors stay on the CPU, and an attribute of their storage says that they are on the GPU."""

import collections
import contextlib
import sys
import threading
import weakref

import torch
from torch.utils._python_dispatch import _disable_current_modes


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else None


def on_gpu(tensor):
    return getattr(storage_of(tensor), "on_gpu", False)


def tensors_in(*values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


@contextlib.contextmanager
def on_the_host():
    """Inside, tensors are the CPU tensors that they really are."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch._C._DisableAutocast(), torch.no_grad():
        yield


class Generator(torch._C.Generator):
    """Stands in for `torch.Generator`."""

    is_capturing = False  # torch 2.11 leaves the default generator so after a failed capture, and it then refuses work

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self.on_gpu = torch.device(device).type == "cuda"
        return self

    def __init__(self, device="cpu"):
        pass

    def clone_state(self):
        return Generator("cuda").set_state(self.get_state())

    def graphsafe_set_state(self, other):
        self.is_capturing = False
        return self.set_state(other.get_state())


class _Thread(threading.local):
    makes_on_gpu = False  # where a tensor goes that an operator makes from no other
    is_moving = False  # a function is taking a tensor to or from the host, and has made the checks itself
    graph = None  # that is being captured


class Gpu:
    def __init__(self, count):
        self.count, self.index, self.is_taken = count, 0, False
        self.memory, self.capability = 80 << 30, (9, 0)
        self.allocated = self.peak = 0
        self.waits = collections.Counter()  # by the product's line
        self.counts = collections.Counter()  # of the host's launches, kernels, captures, replays and collectives
        self.moved = 0  # bytes in the arguments and results of launches. What a graph replays is not counted
        self.casts = collections.Counter()  # from fp32 to 16 bits, by the address that they read
        self.refuses_waits = False
        self.generator = Generator("cuda")
        self.thread = _Thread()

    @property
    def device(self):
        return torch.device("cuda", self.index)

    def take(self, device):
        self.index, self.is_taken = getattr(device, "index", device), True

    def names_it(self, device):
        """Whether `device` is this GPU rather than the host."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type == "cuda" and self.is_taken and device.index not in (None, self.index):
            raise RuntimeError(f"this process has taken cuda:{self.index}, but uses {device}")
        return device.type == "cuda"

    @contextlib.contextmanager
    def setting(self, **values):
        before = {name: getattr(self.thread, name) for name in values}
        vars(self.thread).update(values)
        try:
            yield
        finally:
            vars(self.thread).update(before)

    def allocate(self, tensor):
        """Puts a new tensor on the device. What a capture allocates is in a pool, and is not counted."""
        storage = storage_of(tensor)
        if storage is None or getattr(storage, "on_gpu", False):
            return tensor
        size = 0 if self.thread.graph else storage.nbytes()
        if self.allocated + size > self.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes")
        storage.on_gpu, storage.in_pool = True, bool(self.thread.graph)
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, size).atexit = False
        return tensor

    def launch(self, tensors):
        if not self.thread.graph:
            self.counts["launches"] += 1
            self.moved += sum(each.nbytes for each in tensors)

    def wait(self, cause):
        """The host stands still until the device has done all its work."""
        if self.thread.graph:
            self.thread.graph.invalidate(cause)
        if self.refuses_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals.get("__name__", "").startswith("pretrain."):
            frame = frame.f_back
        self.waits[f"{frame.f_globals.get('__name__')}:{frame.f_lineno} {cause}"] += 1

    def transfer(self, host, non_blocking):
        """A copy between the device and the tensor `host`, either way."""
        if self.thread.graph or not (non_blocking and getattr(storage_of(host), "is_locked", False)):
            self.wait("a copy to or from the host")

    @contextlib.contextmanager
    def drawing(self):
        """Random operators take the CPU's generator, so for a while that gets the state of the device's."""
        if self.generator.is_capturing and not self.thread.graph:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
        hosts = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        try:
            yield
        finally:
            if not self.thread.graph:
                self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(hosts)

    def _free(self, size):
        self.allocated -= size
