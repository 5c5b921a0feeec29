"""Calling the kernels with tensors."""

import ctypes
import functools
import os
import subprocess

import torch
from torch import Tensor

from pretrain.kernels.cpu import build

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_KNOWN = (torch.float32, torch.bfloat16, torch.int64)


class Kernels:
    """`target` is for the compiler, such as -mavx2. The choices below follow from the kind of CPU, never from timing,
    so that a run repeats bit for bit."""

    def __init__(self, target: str | None = None) -> None:
        self._target, self._library = target, build.compiled(target)
        self._bf16_libraries: dict[bool, ctypes.CDLL] = {}
        self._library.word_loss_room.restype = self._library.int16_room.restype = ctypes.c_int64
        self.lanes: int = self._library.vector_lanes()
        asked = os.environ.get("PRETRAIN_KERNELS")
        # On ARM, torch has the vendors' libraries, which use SVE and Apple's matrix unit.
        self.own_products = self.lanes >= 8 and asked != "torch-products"
        # torch's BLAS on x86 is MKL. On AMD it leaves AVX-512 unused, and is slow on thin products.
        self.is_intel = "GenuineIntel" in build.processor()
        self.bf16_unit = asked == "bf16-unit" or (asked != "no-bf16-unit" and has_bf16_unit())
        # On Intel, oneDNN has AMX, which is several times as fast as the instruction that our products use.
        self.own_bf16_products = self.own_products and not self.is_intel and bool(self._library.has_pair_products())

    def call(self, name: str, *arguments: Tensor | int | float | None) -> int:
        """Tensors go as pointers, ints as int64 and floats as doubles, so each must be of the C parameter's kind.

        If one is bf16, all that the kernel declares as `act` must be.
        """
        library, values = self._library, list[object]()
        for value in arguments:  # a step has thousands, and asking whether one is a Tensor is slow, so that comes last
            if isinstance(value, int):
                values.append(ctypes.c_int64(value))
            elif isinstance(value, float):
                values.append(ctypes.c_double(value))
            elif value is None:
                values.append(None)
            else:
                assert value.is_cpu and value.is_contiguous() and value.dtype in _KNOWN
                library = self._bf16_library if value.dtype is torch.bfloat16 else library
                values.append(ctypes.c_void_p(value.data_ptr()))
        result: int = getattr(library, name)(*values)
        return result

    @property
    def _bf16_library(self) -> ctypes.CDLL:
        if (own := self.own_bf16_products) not in self._bf16_libraries:
            self._bf16_libraries[own] = build.compiled(self._target, "-DBF16_ACTIVATIONS", *["-DPAIRED"] * own)
        return self._bf16_libraries[own]


def has_bf16_unit() -> bool:
    """Without oneDNN, torch multiplies bf16 in a plain loop."""
    has_unit = not {"avx512_bf16", "amx_bf16"}.isdisjoint(build.processor().split())
    return has_unit and torch.backends.mkldnn.is_available()


def load(dtype: torch.dtype = torch.float32) -> Kernels | None:
    """None where the kernels that `dtype` needs cannot be built, or PRETRAIN_KERNELS=0 asks for plain torch."""
    return built if os.environ.get("PRETRAIN_KERNELS") != "0" and isinstance(built := _build(dtype), Kernels) else None


def why_absent(dtype: torch.dtype = torch.float32) -> str:
    return f"there is no working C compiler ({_build(dtype)}; install gcc, or set CC)"


@functools.cache
def _build(dtype: torch.dtype) -> Kernels | str:
    try:
        built = Kernels() if dtype == torch.float32 else _build(torch.float32)
        if isinstance(built, Kernels) and dtype == torch.bfloat16 and built.bf16_unit:
            built._bf16_library.vector_lanes()  # builds it now: the cache may hold only the fp32 library
        return built
    except (OSError, subprocess.CalledProcessError) as error:
        lines = error.stderr.decode(errors="replace").splitlines() if hasattr(error, "stderr") else []
        return str(next((line for line in lines if "error" in line), type(error).__name__))
