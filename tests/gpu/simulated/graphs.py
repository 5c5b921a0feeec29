"""CUDA graphs. A capture changes nothing, and a replay works on the very memory that the capture saw."""

import weakref

import torch
from torch.utils._pytree import tree_map_only

from tests.gpu.simulated.device import on_gpu, on_the_host, storage_of


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`, once a subclass has set `gpu`."""

    gpu = None

    def __init__(self):
        self._steps, self._borrowed, self._originals, self._is_valid = [], weakref.WeakSet(), {}, True

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if self.gpu.thread.graph:
            raise RuntimeError("a capture is already under way")
        self.gpu.thread.graph, self.gpu.generator.is_capturing = self, True

    def capture_end(self):
        if self.gpu.thread.graph is not self:
            raise RuntimeError("this graph is not being captured in this thread")
        self.gpu.thread.graph, self._borrowed_count = None, len(self._borrowed)
        with on_the_host():
            while self._originals:
                storage, original = self._originals.popitem()
                storage.copy_(original)
        if not self._is_valid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self.gpu.generator.is_capturing = False
        self.gpu.counts["captures"] += 1

    def replay(self):
        if len(self._borrowed) < self._borrowed_count:
            raise RuntimeError("a graph uses memory that has been freed since its capture")
        self.gpu.counts["replays"] += 1
        self.gpu.launch([])
        with on_the_host():
            for work, arguments in self._steps:
                work(*arguments)

    def invalidate(self, cause):
        self._is_valid = False
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")

    def protect(self, written):
        """Operators run during a capture, to give their results a shape. What they overwrite is put back."""
        for storage in map(storage_of, written):
            if not storage.in_pool and storage not in self._originals:
                self._originals[storage] = storage.clone()

    def record(self, work, *arguments):
        self._steps.append((work, tree_map_only(torch.Tensor, self._as_captured, arguments)))

    def _as_captured(self, tensor):
        """A graph keeps its pool alive, and no other memory. A number from the host stays what it was."""
        if not on_gpu(tensor):
            return tensor.detach().clone()
        storage = storage_of(tensor)
        if not storage.in_pool:
            self._borrowed.add(storage)
            storage = torch._C._construct_storage_from_data_pointer(
                storage.data_ptr(), storage.device, storage.nbytes()
            )
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
