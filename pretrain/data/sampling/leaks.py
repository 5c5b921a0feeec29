"""What training must leave out, beyond the evaluation text itself, so that it sees no passage of that text."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretrain.data.cache import build_once
from pretrain.store.digests import digest

log = logging.getLogger(__name__)

# As for GPT-3, a passage that the training text has more often than this is boilerplate or a set phrase, and stays.
MOST_COPIES = 10

_VERSION = 1
_ATTEMPTS = 4

Arrays = dict[str, NDArray[Any]]


def find_leaks(cache: Path, key: object, share: float, search: Callable[[float], Arrays]) -> Arrays:
    """`search` for this held-out share, or for a smaller one if that takes over twice the share from training.

    Its result has `cost`, the share of the data that holding out takes, and `common`, the share of the evaluation's
    passages that stay. It reads the whole corpus, so it is cached, under a key without the sequence length.
    """

    def write(folder: Path) -> None:
        tried = share
        for _ in range(_ATTEMPTS):
            found = search(tried) | {"share": np.array(tried)}
            if found["cost"] <= 2 * share:
                break
            tried *= share / float(found["cost"])
        np.savez(folder / "leaks.npz", allow_pickle=False, **found)

    folder = cache / "indices" / digest(["leaks", _VERSION, key])
    build_once(folder, write)
    with np.load(folder / "leaks.npz", allow_pickle=False) as stored:
        return dict(stored)


def describe(tokens: int, kept: int, common: float) -> None:
    if tokens:
        amount = f"{tokens:,} tokens ({tokens / (tokens + kept):.1%})"
        log.info("Left out of training: %s in passages that the evaluation text has too", amount)
    if common >= 0.5:
        log.warning(
            "%.0f%% of the evaluation text is also trained on, since the data repeats it over and over: its loss "
            "measures the fit. If the data has copies of one text, give that text once",
            100 * common,
        )
    elif common >= 0.01:
        log.info("Of the evaluation text, %.0f%% is common in the training text, as boilerplate is", 100 * common)
