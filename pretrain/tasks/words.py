"""The words of raw text, which no model's tokenizer decides, so that all models are scored on the same ones."""

import numpy as np
import tokenizers
from tokenizers import pre_tokenizers

from pretrain.data.arrays import Ints

# BERT's punctuation, and the scripts in which a name does not end at a space.
_ALONE = r"\p{P}!-/:-@\[-`{-~\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORDS = pre_tokenizers.Split(tokenizers.Regex(rf"[{_ALONE}]\p{{M}}*|[^\s{_ALONE}]+"), "removed", invert=True)


def word_offsets(text: str) -> Ints:
    """[words, 2]: where each begins and ends. A word is a run of letters and digits, or one of the other signs."""
    return np.array([span for _, span in _WORDS.pre_tokenize_str(text)], np.int64).reshape(-1, 2)
