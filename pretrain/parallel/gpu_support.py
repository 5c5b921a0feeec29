"""Whether the installed torch can drive this machine's GPU and, if it cannot, which build can."""

import re
import shlex
import sys
import warnings
from pathlib import Path

import torch

_TORCH = "2.13.0"  # a release that has both of the builds below
_DRIVER = Path("/proc/driver/nvidia/version")
_LEAST_DRIVER = {12: 525, 13: 580}  # by the major version of CUDA


def why_unusable(index: int) -> str | None:
    """Torch counts GPUs that it cannot use, so this runs a small computation on it."""
    name, capability = f"GPU {index}", None
    try:
        with warnings.catch_warnings(action="ignore"):  # torch would print its own long advice on every rank
            properties = torch.cuda.get_device_properties(index)
            name, capability = f"the {properties.name}", (properties.major, properties.minor)
            torch.ones(1, device=torch.device("cuda", index)).add_(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        cause = re.split(r"\n|(?<=\.) ", str(error).strip())[0].rstrip(".")
        return f"torch {torch.__version__} cannot use {name} ({cause}): {_remedy(cause, capability)}"
    return None


def why_none_visible() -> str | None:
    """The reason, if the machine has NVIDIA's driver and torch was built without CUDA."""
    if torch.version.cuda is not None or not _DRIVER.exists():
        return None
    build = "cu130" if _driver() >= _LEAST_DRIVER[13] else "cu126"
    return f"torch {torch.__version__} was built without CUDA: to train on this machine's GPUs, {_install(build)}"


def _remedy(cause: str, capability: tuple[int, int] | None) -> str:
    if re.search("out of memory|busy or unavailable|ECC", cause):
        return "another process holds it or it is faulty, as nvidia-smi will show; or pass --device cpu"
    if capability is not None and capability >= (10, 0):  # CUDA 12.6 predates Blackwell
        return f"with driver {_LEAST_DRIVER[13]} or later, {_install('cu130')}"
    if 0 < _driver() < _LEAST_DRIVER[12]:
        return f"driver {_driver()} is too old for any build, so install {_LEAST_DRIVER[12]} or later"
    return f"PyPI's build needs driver {_LEAST_DRIVER[13]} and a T4 or later; for older ones, {_install('cu126')}"


def _install(build: str) -> str:
    index = f"https://download.pytorch.org/whl/{build}"
    return f"run {shlex.quote(sys.executable)} -m pip install torch=={_TORCH}+{build} --index-url {index}"


def _driver() -> int:
    """The major version, or 0 if it is unknown."""
    found = re.search(r"\s(\d{3})\.\d+", _DRIVER.read_text()) if _DRIVER.exists() else None
    return int(found[1]) if found else 0
