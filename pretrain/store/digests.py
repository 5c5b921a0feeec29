"""Hashes of values and files. Checkpoints, corpora and the cache store them, so they must never change."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash


def digest(value: Any) -> str:
    """A hash of a JSON value."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
