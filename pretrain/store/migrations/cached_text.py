"""The text of a run that other readers than today's have read. Only the cache can still give it exactly."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

_GUESSES = 3  # each costs an index of its corpus


def cached_corpora(record: dict[str, Any], cache: Path) -> list[list[str]]:
    """Guesses at the folders of the corpora that a run trains on. The data's fingerprint must confirm one."""
    identity, settings = record["identity"], record["settings"]
    found: dict[str, tuple[int, str]] = {}
    for path in sorted(cache.glob("corpora/*/manifest.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (manifest := json.loads(path.read_bytes()))["tokenizer"] == identity["tokenizer"]:
                found[manifest["fingerprint"]] = manifest["tokens"], str(path.parent)
    evaluated = [fingerprint for each in identity["eval_data"] for fingerprint in each]
    if not settings["eval_data"]:  # the held-out text is then part of each corpus, which names them all
        return [[found[each][1] for each in evaluated]] if found.keys() >= set(evaluated) else []
    # Training leaves out the documents of --eval-data, so its corpus has at least the tokens that it counted.
    large = [each for name, each in found.items() if name not in evaluated and each[0] >= record["corpus"]["tokens"]]
    return [] if settings["data_weights"] else [[folder] for _, folder in sorted(large)[:_GUESSES]]
