"""The small JSON files of a model, from a folder or from the hub."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pretrain.errors import UserError, first_line

_CONFIGS = ("config.json", "bert_config.json")  # the second is the name in Google's releases
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_LARGEST = 16 << 20


def config_in(folder: Path) -> Path | None:
    return next((folder / name for name in _CONFIGS if (folder / name).is_file()), None)


def parse_json(text: bytes, name: object) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise UserError(f"{name} is nested too deeply to be a model's configuration") from None
    except ValueError as error:
        raise UserError(f"{name} is not JSON: {error}") from None


def read_config_file(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST:
        raise UserError(f"{path} is over {_LARGEST >> 20} MB, too large to be a model's configuration")
    if not isinstance(values := parse_json(path.read_bytes(), path), dict):
        raise UserError(f"{path} must hold one JSON object, as transformers' config.json does")
    return values


def read_stock_values(source: str) -> dict[str, Any]:
    """The config.json of a folder or a hub model."""
    with reading(source):
        if not Path(source).is_dir():
            from huggingface_hub import hf_hub_download

            path: Path | None = Path(hf_hub_download(source, _CONFIGS[0], local_files_only=is_cached(source)))
        else:
            path = config_in(Path(source))
        if path is None:
            raise UserError(f"{source} holds no config.json, so it is neither a run nor a transformers model")
        try:
            return read_config_file(path)
        except UserError as error:
            raise UserError(f"cannot load the model {source}: {error}") from None


def is_cached(source: str) -> bool:
    """A hub model that is here is used as it is, so a node behind a firewall never waits for the hub."""
    from huggingface_hub import try_to_load_from_cache

    if Path(source).is_dir():
        return True
    config, *weights = (isinstance(try_to_load_from_cache(source, n), str) for n in (_CONFIGS[0], *_WEIGHT_FILES))
    return config and any(weights)


@contextmanager
def reading(source: str) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise UserError(
            f"cannot load the model {source}: its .bin file is damaged, or holds more than tensors"
        ) from error
    except (OSError, ValueError, RuntimeError, EOFError, SafetensorError) as error:
        what = "" if Path(source).is_dir() else ", which is no folder, from the hub"
        raise UserError(f"cannot load the model {source}{what}: {first_line(error)}") from error
