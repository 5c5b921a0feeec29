"""Pairs of an acceptable sentence and an unacceptable one that differs little from it, as BLiMP's."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from pretrain.data import read_table
from pretrain.data.arrays import Ints
from pretrain.data.read.find_files import find_files
from pretrain.data.read.streams import COMPRESSIONS
from pretrain.errors import UserError
from pretrain.tasks.read.columns import cell, names_in, unclear
from pretrain.tasks.read.used_rows import VERDICT_COLUMNS, is_rejected, name_unused

log = logging.getLogger(__name__)

_COLUMNS = (("sentence_good", "sentence_bad"), ("good_sentence", "bad_sentence"), ("sen", "wrong_sen"), ("good", "bad"))


@dataclass(frozen=True)
class MinimalPairs:
    good: list[str]
    bad: list[str]
    files: list[str]  # their names, without suffixes
    file_of: Ints  # [pairs]

    def __len__(self) -> int:
        return len(self.good)


def read_minimal_pairs(paths: Sequence[str], encoding: str = "utf-8", limit: int | None = None) -> MinimalPairs:
    """From files, folders and globs. With a `limit`, only so many pairs are kept, evenly spread."""
    files = list(dict.fromkeys(Path(file.path) for path in paths for file in find_files(path)))
    by_file, unused = zip(*(_read(path, encoding) for path in files), strict=True)
    name_unused(", ".join(paths), dict.fromkeys(chain(*unused)))
    pairs = [pair for each in by_file for pair in each]
    count = min(len(pairs), limit or len(pairs))
    kept = np.arange(count) * len(pairs) // count
    good, bad = ([pairs[number][side] for number in kept] for side in (0, 1))
    return MinimalPairs(good, bad, _names(files), np.repeat(np.arange(len(files)), list(map(len, by_file)))[kept])


def _read(path: Path, encoding: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Also the columns that it does not use."""
    rows = [{name.replace(" ", "_"): value for name, value in row.items()} for row in read_table(path, (), encoding)]
    present = names_in(rows[:100])
    if present and not (names := next((names for names in _COLUMNS if set(names) <= set(present)), None)):
        raise unclear(path, present, "minimal pairs need sentence_good and sentence_bad")
    pairs = []
    for number, row in enumerate(filter(None, rows), 1):
        if is_rejected(row):
            continue
        good, bad = (cell(path, name, row.get(name)) for name in names or ())
        if bool(good) != bool(bad):
            raise UserError(f"{path}, row {number}: the pair has only one sentence, {(good or bad)[:40]!r}")
        pairs += [(good, bad)] * bool(good)
    if not pairs:
        raise UserError(f"{path} has no pairs")
    if rejected := sum(map(is_rejected, rows)):
        log.info("Rejected %d of the %d rows of %s are left out", rejected, len(rows), path)
    return pairs, [name for name in present if name not in (*(names or ()), *VERDICT_COLUMNS)]


def _names(files: list[Path]) -> list[str]:
    """As much of each path as tells the files apart."""
    top = os.path.commonpath([path.parent for path in files])
    whole = [path.relative_to(top) for path in files]
    short = [(path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).with_suffix("") for path in whole]
    return [str(path) for path in (short if len(set(short)) == len(short) else whole)]
