"""The first tokens of texts of any length, without tokenizing the rest."""

import re
from collections.abc import Sequence

import numpy as np

from pretrain.data.arrays import Ints, offsets_of
from pretrain.data.tokenize.encode import encode_in_batches
from pretrain.data.tokenize.tokenizer import Tokenizer

_MARGIN = 128  # tokens before a cut that the text after it may change
_LONGEST = 1 << 20  # characters, past which no longer start is tried
_LONG_RUN = re.compile(r"(\s{1024})\s+|(?<![^\W_])([^\W_]{1024})[^\W_]+")

Row = Sequence[str]  # a text, or a pair


def encode_starts(columns: Sequence[Sequence[str]], tokenizer: Tokenizer, tokens: int) -> list[list[Ints]]:
    """[rows, columns]: the ids of each text, or of a start of it that has more than `tokens`.

    Of a pair, the text that has more tokens still has more here, since stock cuts that one less.
    """
    rows, size = list(zip(*columns, strict=True)), 8 * (tokens + _MARGIN)
    return [
        starts if _are_enough(row, starts, size, tokens) else _longer(row, tokenizer, size, tokens)
        for row, starts in zip(rows, _encode(rows, tokenizer, size), strict=True)
    ]


def _longer(row: Row, tokenizer: Tokenizer, size: int, tokens: int) -> list[Ints]:
    while True:
        (starts,) = _encode([row], tokenizer, size := 4 * size)
        if _are_enough(row, starts, size, tokens):
            return starts
        if size >= _LONGEST:
            break
    # So few tokens come from long runs of whitespace, or from long words that are one unknown token each.
    row = [_LONG_RUN.sub(r"\1\2", text) if len(ids) <= tokens else text for text, ids in zip(row, starts, strict=True)]
    (starts,) = _encode([row], tokenizer, size)
    # Between two texts of this size, the one with more characters is taken to have more tokens.
    return [ids[: tokens + 1 + (len(text) > min(map(len, row)))] for text, ids in zip(row, starts, strict=True)]


def _are_enough(row: Row, starts: list[Ints], size: int, tokens: int) -> bool:
    cut = [len(ids) for text, ids in zip(row, starts, strict=True) if len(text) > size]
    whole = [len(ids) for text, ids in zip(row, starts, strict=True) if len(text) <= size]
    return not cut or (len(cut) == 1 and cut[0] > max([tokens, *whole]) + _MARGIN)


def _encode(rows: Sequence[Row], tokenizer: Tokenizer, size: int) -> list[list[Ints]]:
    ids, lengths = encode_in_batches([text[:size] for row in rows for text in row], tokenizer)
    starts = iter(np.split(ids.astype(np.int64), offsets_of(lengths)[1:-1]))
    return [[next(starts) for _ in row] for row in rows]
