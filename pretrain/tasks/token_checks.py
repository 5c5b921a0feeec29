"""Before any training, a sample of the examples must be known to the tokenizer, and get stock's ids from it."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import chain, islice
from weakref import WeakSet

import numpy as np

from pretrain.data import Tokenizer
from pretrain.data.tokenize.parity import AS_SAVED, as_saved, hold_to_stock
from pretrain.data.tokenize.unknown import check_known, unknown_shares
from pretrain.model.stock_library import transformers
from pretrain.tasks.encoding import encode_texts, word_pieces
from pretrain.tasks.start import Start

Rows = Sequence[Sequence[str]]  # each is a text, a pair of texts, or a sentence's words

_EVENLY, _WITH_ADDED = 200, 50  # rows
_CHARACTERS, _WORDS = 1 << 13, 512  # of a row, since stock tokenizes all that it is given
_OF_A_WORD = 64  # characters
_warned: WeakSet[Tokenizer] = WeakSet()  # each model's is named once, however many files and blocks it is given


def check_texts(rows: Rows, start: Start) -> None:
    transformers()  # this quiets it on every rank, since a tokenizer in Python warns of each pair that it cuts
    _check_known(rows, start)
    # Stock takes them one by one, since its memory for a pair grows with the product of the two lengths.
    sample = [[text[: min(8 * start.max_length, _CHARACTERS)] for text in row] for row in _sample(rows, start)]
    ours = encode_texts(start.tokenizer, start.config, list(zip(*sample, strict=True)), start.max_length)
    stock = partial(as_saved(start.tokenizer, start.config.model_type), truncation=True, max_length=start.max_length)
    theirs = [stock(*([text] for text in row))["input_ids"][0] for row in sample]
    _compare([ids.tolist() for ids in np.split(ours.ids, ours.offsets[1:-1])], theirs, start)


def check_words(rows: Rows, start: Start) -> None:
    _check_known(rows, start)
    sentences = [[word[:_OF_A_WORD] for word in words[:_WORDS]] for words in _sample(rows, start)]
    tokenizer, stock = start.tokenizer, as_saved(start.tokenizer.for_words, start.config.model_type)
    pieces = iter(word_pieces(tokenizer, list(chain(*sentences)), _CHARACTERS))
    ours = [[tokenizer.cls_id, *chain(*islice(pieces, len(words))), tokenizer.sep_id] for words in sentences]
    _compare(ours, stock(sentences, is_split_into_words=True, verbose=False)["input_ids"], start)


def _compare(ours: Sequence[Sequence[int]], stock: Sequence[Sequence[int]], start: Start) -> None:
    advice = f"a model that is fine-tuned from {start.location} would not score in use what it scores here"
    hold_to_stock(ours, stock, start.tokenizer, AS_SAVED, advice)


def _check_known(rows: Rows, start: Start) -> None:
    texts = [" ".join(text[:_CHARACTERS] for text in row[:_WORDS])[:_CHARACTERS] for row in _evenly(rows)]
    advice = f"use a model that was made for such text, or adapt {start.location} to it with --new-tokenizer"
    shares = unknown_shares(texts, start.tokenizer)
    if check_known(*shares, "the examples", advice, warns=start.tokenizer not in _warned):
        _warned.add(start.tokenizer)


def _sample(rows: Rows, start: Start) -> Rows:
    """Tokenizers differ most around their added tokens, which few rows may have."""
    added = re.compile("|".join(map(re.escape, start.tokenizer.added_tokens)))
    with_added = (row for row in rows if any(added.search(text, 0, _CHARACTERS) for text in row))
    return [*_evenly(rows), *islice(with_added, _WITH_ADDED)]


def _evenly(rows: Rows) -> Rows:
    return rows[:: -(-len(rows) // _EVENLY)]
