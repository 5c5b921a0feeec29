"""`torch.cuda`, autocast, and the places where torch would leave the simulation's modes."""

import contextlib
import os
import threading
import time
from types import SimpleNamespace

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes

from pretrain.model.ops import matmul_rate
from tests.gpu.simulated.device import Generator
from tests.gpu.simulated.functions import Functions
from tests.gpu.simulated.graphs import Graph
from tests.gpu.simulated.operators import Operators


def replacements(gpu):
    yield from ((torch.cuda, name, value) for name, value in _cuda(gpu).items())
    yield torch._C, "_cuda_endAllocateToPool", lambda index, pool: None
    yield torch, "Generator", Generator
    yield torch.backends.cuda, "is_flash_attention_available", lambda: True
    # Autograd's hooks see a tensor's true device or the simulated one, depending on who calls them.
    yield checkpoint, "_allowed_determinism_checks_to_fns", {"default": lambda x: {"shape": x.shape, "dtype": x.dtype}}
    yield matmul_rate, "_SIZE_ON_GPU", 256  # a CPU would take seconds for each product

    def for_the_cpu(function, place):
        def replacement(*args, **kwargs):
            if kwargs.get("device_type") == "cuda":
                kwargs["device_type"] = "cpu"
            return function(
                *("cpu" if n == place and each == "cuda" else each for n, each in enumerate(args)), **kwargs
            )

        return replacement

    yield torch.autocast, "__init__", for_the_cpu(torch.autocast.__init__, 1)
    yield torch, "is_autocast_enabled", for_the_cpu(torch.is_autocast_enabled, 0)
    yield torch, "get_autocast_dtype", for_the_cpu(torch.get_autocast_dtype, 0)

    run_backward, run_thread, export = torch.autograd._engine_run_backward, threading.Thread.run, torch.onnx.export

    def backward(*args, **kwargs):
        with Functions(gpu):
            return run_backward(*args, **kwargs)

    def thread(self):
        with Functions(gpu), Operators(gpu):
            run_thread(self)

    def traced_on_the_host(*args, **kwargs):
        """The exporter's tracer cannot run under a dispatch mode."""
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return export(*args, **kwargs)

    yield torch.onnx, "export", traced_on_the_host
    yield torch.autograd, "_engine_run_backward", backward
    yield threading.Thread, "run", thread


def _cuda(gpu):
    class Event:
        def __init__(self, enable_timing=False):
            self.record()

        def record(self, stream=None):
            self._time = time.perf_counter()

        def elapsed_time(self, end):
            return 1000 * (end._time - self._time)

        def query(self):
            return True

    class Stream:
        def __init__(self, device=None):
            pass

        def record_event(self):
            return Event()

    def visible():
        names = os.environ.get("CUDA_VISIBLE_DEVICES")
        return list(range(gpu.count)) if names is None else [int(each) for each in names.split(",") if each]

    def properties(device=None):
        index = getattr(device, "index", device)
        number, (major, minor) = visible()[gpu.index if index is None else index], gpu.capability
        return SimpleNamespace(name="simulated GPU", major=major, minor=minor, uuid=number, total_memory=gpu.memory)

    @contextlib.contextmanager
    def on_device(device):
        before, gpu.index = gpu.index, getattr(device, "index", device) or 0
        try:
            yield
        finally:
            gpu.index = before

    return {
        "is_available": lambda: bool(visible()),
        "_initialized": True,
        "device_count": lambda: len(visible()),
        "current_device": lambda: gpu.index,
        "set_device": gpu.take,
        "device": on_device,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties(device).name,
        "get_device_capability": lambda device=None: gpu.capability,
        "is_bf16_supported": lambda including_emulation=True: gpu.capability >= (8, 0),
        "synchronize": lambda device=None: gpu.wait("synchronize"),
        "set_sync_debug_mode": lambda mode: setattr(gpu, "refuses_waits", mode == "error"),
        "empty_cache": lambda: None,
        "memory_allocated": lambda device=None: gpu.allocated,
        "memory_reserved": lambda device=None: gpu.allocated,
        "max_memory_allocated": lambda device=None: gpu.peak,
        "max_memory_reserved": lambda device=None: gpu.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(gpu, "peak", gpu.allocated),
        "mem_get_info": lambda device=None: (gpu.memory - gpu.allocated, gpu.memory),
        "default_generators": (gpu.generator,) * gpu.count,
        "manual_seed_all": gpu.generator.manual_seed,
        "get_rng_state": lambda device="cuda": gpu.generator.get_state(),
        "set_rng_state": lambda state, device="cuda": gpu.generator.set_state(state),
        "Event": Event,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": contextlib.nullcontext,
        "CUDAGraph": type("CUDAGraph", (Graph,), {"gpu": gpu}),
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: gpu.thread.graph is not None,
    }
