"""Labels that are numbers: whether they are scores or the names of classes, and their values."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from pretrain.errors import UserError
from pretrain.tasks.read.columns import number
from pretrain.tasks.read.label_names import spellings, twins

_SCORE_NAME = re.compile("score|rating|similarity")
_LEADING_ZERO = re.compile(r"0\d")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def are_scores(path: Path, column: str, labels: Sequence[str], of_pairs: bool) -> bool:
    """For a file that comes with no --task. Numbers that could be either get a question."""
    # A stray word must be refused as a bad score, and not give hundreds of classes.
    numbers = [label for label in labels if decimal(label) is not None]
    if len(numbers) <= len(labels) / 2:
        return False
    values = {label: decimal(label) or 0.0 for label in dict.fromkeys(numbers)}
    fraction = next((label for label, value in values.items() if not value.is_integer()), None)
    if column == "score" or (fraction and _SCORE_NAME.search(column)):
        return True

    def question(cause: str, other: str = "") -> UserError:
        return UserError(
            f"{path}: the column {column!r} {cause}: pass --task score if these are quantities, "
            f"or --task classes if they are names, such as codes{other}"
        )

    if comma := next((label for label in values if "," in label), None):
        raise question(f"holds {comma!r}, which may have a decimal comma", ", or --task labels if they are lists")
    code = next(filter(_LEADING_ZERO.match, values), None)
    low, high = min(values.values()), max(values.values())
    if not fraction:
        if len(values) > 20 and high - low >= 1.5 * len(values) and not code:  # numbered classes leave few gaps
            raise question(f"holds {len(values):,} different whole numbers, from {low:g} to {high:g}")
        return False
    if code:
        raise question(f"holds the fraction {fraction!r}, but also {code!r} with a leading zero")
    # Probabilities, similarities, half stars, and the means of up to four ratings.
    largest, in_twelfths = max(high, -low), all(abs(math.remainder(each, 1 / 12)) < 0.005 for each in values.values())
    if largest <= 1 or (largest <= 10 and (of_pairs or in_twelfths)):
        return True
    if pair := twins(spellings(values)):
        raise question(f"holds {pair}, which are one number but may be two codes")
    if len(values) <= len(numbers) / 2:
        raise question(f"holds fractions such as {fraction!r}, but only {len(values):,} different ones")
    return True


def read_scores(path: Path, labels: Sequence[str], was_asked: bool) -> list[float]:
    """A file has decimal points or decimal commas."""
    scores = []
    for label in labels:
        if (value := decimal(label)) is None or not math.isfinite(value):
            advice = "" if was_asked else "; for classes, pass --task classes"
            raise UserError(f"{path}: the score {label[:40]!r} is not a number like 3.5{advice}")
        scores.append(value)
    commas = [label for label in labels if "," in label]
    if commas and (all(map(_THOUSANDS.fullmatch, commas)) or any("." in label for label in labels)):
        raise UserError(
            f"{path}: the comma in the score {commas[0]!r} may mark decimals or thousands: "
            "write every score with a decimal point, and with nothing between thousands"
        )
    return scores


def decimal(label: str) -> float | None:
    """With a decimal point or comma."""
    return number(label.replace(",", "."))
