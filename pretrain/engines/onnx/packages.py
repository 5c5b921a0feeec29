"""The optional ONNX packages. Modules that import them at the top are imported only after these checks."""

import importlib
from typing import Any

from pretrain.errors import UserError

_INSTALL = "in pretrain's clone, run pip install '.[onnxruntime]'"


def require_onnx(purpose: str) -> None:
    try:
        importlib.import_module("onnx")
    except ImportError as error:
        raise UserError(f"{purpose} needs the onnx package: {_INSTALL}") from error


def require_runtime(purpose: str = "the ONNX Runtime engine") -> Any:
    """The `onnxruntime` module, provided that it is the build that can make gradient graphs."""
    try:
        runtime = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise UserError(
            f"{purpose} needs onnxruntime-training-cpu, which exists for Linux x86-64 up to Python 3.12: {_INSTALL}"
        ) from error
    bindings = getattr(getattr(runtime, "capi", None), "_pybind_state", None)
    if not hasattr(bindings, "GradientGraphBuilder"):
        raise UserError(
            f"{purpose} needs onnxruntime-training-cpu, but plain onnxruntime has taken its place: "
            f"pip uninstall onnxruntime onnxruntime-training-cpu, then {_INSTALL}"
        )
    require_onnx(purpose)
    return runtime
