"""Tags that mark where entities begin and end: BIO, BIOES, BILOU and BMES, with the mark before or after the type."""

import re
from collections.abc import Iterable, Sequence

OUTSIDE = "O"

_PREFIX = re.compile(r"(?P<mark>[BIMESLU])(?:[-_:.](?P<type>.+))?", re.IGNORECASE)
_SUFFIX = re.compile(r"(?P<type>.+)[-_:.](?P<mark>[BIMESLU])", re.IGNORECASE)


def marked_as(tags: Iterable[str]) -> re.Pattern[str] | None:
    """The pattern that splits these tags into `mark` and `type`, or None for plain tags."""
    upper = {tag.upper() for tag in tags}
    others = upper - {OUTSIDE}
    # On a tie, as between B-L and B-I alone, the usual order wins.
    pattern = max(_PREFIX, _SUFFIX, key=lambda each: sum(bool(each.fullmatch(tag)) for tag in others))
    typed = [parts["mark"] for tag in others if (parts := pattern.fullmatch(tag)) and parts["type"]]
    if len(typed) > len(others) / 2 and (OUTSIDE in upper or "B" in typed or "I" in typed):
        return pattern
    if any(re.match("[BI][-_].", tag) for tag in upper) or ("B" in upper and upper <= set("BIMESLUO")):
        return _PREFIX
    return None


def with_prefixes(tags: Sequence[str]) -> tuple[list[str], bool]:
    """A model's tags as the readers spell them, and whether they have prefixes. Then one such as PAD becomes O."""
    if not (pattern := marked_as(tags)):
        return list(tags), False
    found = (pattern.fullmatch(tag) for tag in tags)
    return ["-".join(filter(None, [each["mark"].upper(), each["type"]])) if each else OUTSIDE for each in found], True


def is_marked(tag: str) -> bool:
    """Whether it is like B-PER or PER-B. This is stricter than the patterns, since a word must not pass for a tag."""
    return bool(re.fullmatch(r"[BIMESLU][-_:].+|.+[-_:][BIMESLU]", tag))
