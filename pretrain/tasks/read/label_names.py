"""Labels are text, kept as typed. This tells which spellings are one label, and which cells hold several."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from pretrain.tasks.read.columns import cell, number

log = logging.getLogger(__name__)

Key = tuple[float, str, str]

SEPARATORS = "|;,"  # between several labels in one cell; the first that occurs is the one
_OTHER_SIGNS = "#+/&^~*@\\\n\t "  # which may also be part of a label. Hyphens, dots and colons usually are


def label_text(path: Path, column: str, value: Any) -> str:
    """JSON and Parquet hold numbers and not their spellings, and pandas stores 1 as 1.0 beside an empty cell."""
    return cell(path, column, int(value) if isinstance(value, float) and value.is_integer() else value)


def label_key(label: str) -> Key:
    """Yes and YES are one label, as are the two ways to store an accent, and a digit with and without pandas' .0.
    Codes are not: 0420 and 420, 250 and 250.0, or Co and CO.

    Numbers sort first, by value.
    """
    text, value = re.sub(r"^(-?\d)\.0$", r"\1", unicodedata.normalize("NFC", label)), number(label)
    words = [word for word in re.findall(r"[^\W_]+", text) if not word.isdecimal()]
    is_prose = (sum(map(len, words)) > 2 or text.casefold() in ("no", "ok")) and all(
        word.isalpha() and (word.islower() or word.isupper() or word.istitle()) for word in words
    )
    return math.inf if value is None else value, text.casefold(), "" if is_prose else text


def spellings(labels: Iterable[str]) -> dict[Key, str]:
    """The different labels, sorted by their keys. Each is spelled as at its first use."""
    first = {label_key(label): label for label in reversed(dict.fromkeys(labels))}
    return {key: first[key] for key in sorted(first)}


def twins(names: dict[Key, str]) -> str | None:
    """Two different labels that may be meant as one, for a message."""
    seen: dict[float | str, str] = {}
    for (value, folded, _), name in names.items():
        letters = re.sub(r"[\s_]+|\.$", "", unicodedata.normalize("NFKC", folded))
        if (other := seen.setdefault(letters if value == math.inf else value, name)) != name:
            return f"{other[:40]!r} and {name[:40]!r}"
    return None


def learned_labels(path: Path, labels: Iterable[str]) -> dict[Key, str]:
    """The `spellings` of the training file. The log says which were joined, and which were not."""
    different = dict.fromkeys(labels)
    names = spellings(different)
    if joined := [f"{each!r} is {name!r}" for each in different if (name := names[label_key(each)]) != each]:
        log.info("Labels   in %s, %s", path, ", ".join(joined[:10]))
    if pair := twins(names):
        log.info("Labels   in %s, %s are different labels", path, pair)
    return names


def keys_in(labels: Iterable[str], known: dict[Key, str]) -> dict[str, Key]:
    """The key of each label in one file. Another program may have saved all of them otherwise: 1.0 for 1, y for Y."""

    def loose(label: str) -> str:
        return re.sub(r"(?<=\d)\.0+$", "", label).casefold()

    keys = {label: label_key(label) for label in dict.fromkeys(labels)}
    alike = {loose(name): key for key, name in known.items()}
    if len(alike) < len(known) or len(set(map(loose, keys))) < len(keys) or not known.keys().isdisjoint(keys.values()):
        return keys
    return {label: alike.get(loose(label), key) for label, key in keys.items()}


def model_labels(names: Sequence[str]) -> dict[Key, str]:
    """Those of a trained model, in its own order. Of two that are spelled alike, a file can name only the first."""
    known: dict[Key, str] = {}
    for place, name in enumerate(names):
        known[(math.inf, name, str(place)) if label_key(name) in known else label_key(name)] = name
    return known


def keys_for_model(labels: Iterable[str], known: dict[Key, str]) -> dict[str, Key]:
    """As `keys_in`. A file may also give a model's labels by their numbers."""
    keys, numbered = keys_in(labels, known), {label_key(str(place)): key for place, key in enumerate(known)}
    if known.keys().isdisjoint(keys.values()) and numbered.keys() >= set(keys.values()):
        log.info("Labels   %s", ", ".join(f"{each} is {known[numbered[keys[each]]]!r}" for each in sorted(keys)[:10]))
        return {label: numbered[key] for label, key in keys.items()}
    return keys


def joined_cell(cells: Collection[str], signs: str = SEPARATORS + _OTHER_SIGNS) -> tuple[str, str] | None:
    """One of these different cells that holds several labels, and the sign between them.

    Each of its parts is also a cell by itself, or is in other cells and at another place. The levels of a hierarchy,
    as in food#price, keep their places. With a sign that is usual in names, as in Home/Garden, each must be a cell.
    """
    alone = set(cells)
    for sign in signs:
        split = {each: [part.strip() for part in each.split(sign)] for each in cells if sign in each.strip(sign)}
        counts = Counter(part for parts in split.values() for part in set(parts))
        firsts = alone | {parts[0] for parts in split.values()}
        for each, parts in split.items():
            recur = all(part in alone or counts[part] > 1 for part in parts)
            if alone.issuperset(parts) or (sign not in " /&" and recur and (firsts - {parts[0]}).intersection(parts)):
                return each, sign
    return None
