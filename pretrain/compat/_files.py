"""Checkpoint files. Reading one builds plain data only, and never runs code that the file names."""

import argparse
import collections
import io
import os
import pathlib
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
import torch

from pretrain.errors import UserError
from pretrain.store.files import new_file

PathOrStream = str | os.PathLike[str] | IO[bytes]

_ADVICE = "if you trust a class that it names, allow it with torch.serialization.add_safe_globals([TheClass])"


def write_hdf5(target: PathOrStream, tree: Mapping[str, Any]) -> None:
    def write(group: Any, tree: Mapping[str, Any]) -> None:
        for key, value in tree.items():
            name = key.replace("/", "%2F")  # HDF5 would read the slash in an ONNX name as a path
            if isinstance(value, Mapping):
                write(group.create_group(name), value)
            else:
                group[name] = value

    if not isinstance(target, str | os.PathLike):
        with h5py.File(target, "w") as file:
            write(file, tree)
    elif os.path.lexists(target):
        raise FileExistsError(f"{target} exists already, and save_checkpoint does not overwrite")
    else:
        with new_file(target) as temporary, h5py.File(temporary, "w") as file:
            write(file, tree)


def read_hdf5(source: PathOrStream) -> dict[str, Any]:
    def read(group: Any) -> dict[str, Any]:
        return {
            name.replace("%2F", "/"): read(item) if isinstance(item, h5py.Group) else item[()]
            for name, item in group.items()
        }

    try:
        with h5py.File(source, "r") as file:
            return read(file)
    except (OSError, KeyError, RuntimeError) as error:
        raise ValueError(f"{source} is not a whole HDF5 checkpoint: {error}") from error


def read_torch(path: Path) -> dict[str, Any]:
    present = torch.serialization.get_safe_globals()
    plain: list[Any] = [(value, name) for name, value in _plain_globals().items() if (value, name) not in present]
    try:
        with torch.serialization.safe_globals(plain):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        lines = [line.strip() for line in str(error).splitlines() if "WeightsUnpickler error" in line]
        cause = lines[0].split(". ")[0] if lines else "it is damaged"
        raise UserError(f"{path} does not hold plain data only ({cause}): {_ADVICE}") from error
    except Exception as error:  # a damaged file raises whatever its bytes lead the reader to
        raise UserError(f"{path} is not a whole checkpoint: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not a checkpoint")
    return content


def unpickle_hex(text: str | bytes) -> Any:
    try:
        return _PlainUnpickler(io.BytesIO(bytes.fromhex(text if isinstance(text, str) else text.decode()))).load()
    except (pickle.UnpicklingError, EOFError, ValueError) as error:
        raise UserError(f"the checkpoint's user_dict cannot be read as plain data ({error}): {_ADVICE}") from error


class _PlainUnpickler(pickle.Unpickler):
    """torch's restricted reader knows pickle protocol 2 only, and a user_dict is in a later one."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            **_plain_globals(),
            "torch.Size": torch.Size,
            "torch.device": torch.device,
            "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
            "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
            # The real function of this name unpickles its argument without restriction.
            "torch.storage._load_from_bytes": lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=True),
            **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
        }
        for entry in torch.serialization.get_safe_globals():
            value, path = entry if isinstance(entry, tuple) else (entry, f"{entry.__module__}.{entry.__qualname__}")
            allowed.setdefault(path, value)
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return allowed[f"{module}.{name}"]


def _plain_globals() -> dict[str, Any]:
    """What programs keep beside their weights: arrays, scalars, containers, paths and parsed arguments."""
    classes: list[Any] = [argparse.Namespace, collections.OrderedDict, complex, pathlib.PosixPath, np.ndarray, np.dtype]
    classes += [type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"]
    allowed = {f"{kind.__module__}.{kind.__qualname__}": kind for kind in classes}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # before and since NumPy 2
        allowed[f"{module}._reconstruct"] = np.zeros(1).__reduce__()[0]
        allowed[f"{module}.scalar"] = np.float64(0).__reduce__()[0]
    return allowed
