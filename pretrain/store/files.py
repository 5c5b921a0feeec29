"""Files that are either whole or absent after a crash."""

import json
import math
import os
import uuid
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    """Force a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, so that a reader sees the old text or the new."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_text(text, encoding="utf-8")
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(finite(value), indent=2) + "\n")


def finite(value: Any) -> Any:
    """With None for every number that JSON cannot hold."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def publish_folder(temporary: Path, final: Path) -> None:
    """Sync a finished folder and give it its name. `final` must not hold files."""
    readable = temporary.stat().st_mode & 0o666
    for path in temporary.rglob("*"):
        if path.suffix == ".safetensors":  # that library writes for the owner alone, whatever the umask
            path.chmod(readable)
        sync(path)
    sync(temporary)
    temporary.rename(final)
    sync(final.parent)


def default_cache_dir() -> Path:
    """Where tokenized corpora and compiled kernels are kept when no flag says otherwise."""
    if chosen := os.environ.get("PRETRAIN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pretrain"
