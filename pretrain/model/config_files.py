"""The small JSON files of a model, from a folder or from the hub."""

import json
import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pretrain.errors import UserError, first_line
from pretrain.store.files import WEIGHT_FILES

log = logging.getLogger(__name__)

_CONFIGS = ("config.json", "bert_config.json")  # the second is the name in Google's releases
_LARGEST = 16 << 20
_PATIENCE = 3  # seconds, for the hub's answer about a model that is here already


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
    if Path(source).is_dir():
        return True
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(config := try_to_load_from_cache(source, _CONFIGS[0]), str):
        return False
    folder = Path(config).parent
    return any((folder / name).is_file() or _has_all_shards(folder / f"{name}.index.json") for name in WEIGHT_FILES)


def _has_all_shards(index: Path) -> bool:
    shards = read_config_file(index).get("weight_map") if index.is_file() else None
    return isinstance(shards, dict) and all((index.parent / name).is_file() for name in set(map(str, shards.values())))


def hub_file(source: str, name: str) -> Path | None:
    """A file that a hub model may lack. The hub's cache also remembers that one does not exist.

    `transformers` caches a sentence model without its pooling, so a cached model may have files that are not here.
    The hub gets one brief request for those, since `hf_hub_download` would retry for as long as it is told to wait.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    if (known := hub.try_to_load_from_cache(source, name)) is not None:
        return Path(known) if isinstance(known, str) else None
    if is_cached(source):
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(source, name), timeout=_PATIENCE)
        except EntryNotFoundError:
            pass  # the download records that
        except Exception as error:  # the hub's errors share no base class with those of its HTTP library
            if not (isinstance(error, HfHubHTTPError) and error.response.status_code == 404):
                log.warning("the hub cannot be reached, so %s is taken to have no %s", source, name)
            return None
    try:
        return Path(hub.hf_hub_download(source, name))
    except LocalEntryNotFoundError as error:
        # A mirror may answer with a plain 404, which the library takes for a hub that is down.
        if not (isinstance(cause := error.__cause__, HfHubHTTPError) and cause.response.status_code == 404):
            raise
    except EntryNotFoundError:
        pass
    return None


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
