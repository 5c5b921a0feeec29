"""Text that a tokenizer cannot spell."""

import logging
from collections.abc import Sequence

import numpy as np

from pretrain.data.tokenize.tokenizer import Tokenizer
from pretrain.errors import UserError

log = logging.getLogger(__name__)


def unknown_shares(texts: Sequence[str], tokenizer: Tokenizer) -> tuple[float, float]:
    """Of the tokens and of the characters. Each text counts once, however long it is."""
    if not (texts := [text for text in texts if text.strip()]):
        return 0.0, 0.0
    tokens = [np.mean(ids == tokenizer.unk_id) if len(ids) else 0 for ids in tokenizer.encode(texts)]
    lost = np.array(tokenizer.with_unknown.unknown_characters(texts))
    return float(np.mean(tokens)), float(np.minimum(lost / [len("".join(text.split())) for text in texts], 1).mean())


def check_known(
    tokens: float, characters: float, what: str, advice: str, strict: bool = True, warns: bool = True
) -> bool:
    """Returns whether much of the text is unknown, and warns of that. With `strict`, it refuses if most is.

    One unknown token may stand for a whole protein, so the share of characters is checked too.
    """
    shares = f"{characters:.0%} of the characters and " * (characters > 0) + f"{tokens:.0%} of the tokens"
    message = f"{shares} of {what} are unknown to the tokenizer: {advice}"
    if strict and max(tokens, characters) > 0.5:
        raise UserError(message)
    if (is_much := max(tokens, characters) > 0.02) and warns:
        log.warning("%s", message)
    return is_much
