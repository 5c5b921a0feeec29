"""Before any work, a sample of the examples must be known to the tokenizer, and get stock's ids from it."""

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
from pretrain.tasks.encoding import encode_texts
from pretrain.tasks.text_setup import TextSetup
from pretrain.tasks.windows import word_pieces

Rows = Sequence[Sequence[str]]  # each is a text, a pair of texts, or a sentence's words

_EVENLY, _WITH_ADDED = 200, 50  # rows
_CHARACTERS, _WORDS = 1 << 13, 512  # of a row, since stock tokenizes all that it is given
_OF_A_WORD = 64  # characters
_warned: WeakSet[Tokenizer] = WeakSet()  # each model's is named once, however many files and blocks it is given


def check_texts(rows: Rows, setup: TextSetup) -> None:
    transformers()  # this quiets it on every rank, since a tokenizer in Python warns of each pair that it cuts
    _check_known(rows, setup)
    # Stock takes them one by one, since its memory for a pair grows with the product of the two lengths.
    sample = [[text[: min(8 * setup.max_length, _CHARACTERS)] for text in row] for row in _sample(rows, setup)]
    ours = encode_texts(setup.tokenizer, setup.config, list(zip(*sample, strict=True)), setup.max_length)
    stock = partial(as_saved(setup.tokenizer, setup.config.model_type), truncation=True, max_length=setup.max_length)
    theirs = [stock(*([text] for text in row))["input_ids"][0] for row in sample]
    _compare([ids.tolist() for ids in np.split(ours.ids, ours.offsets[1:-1])], theirs, setup)


def check_words(rows: Rows, setup: TextSetup) -> None:
    _check_known(rows, setup)
    sentences = [[word[:_OF_A_WORD] for word in words[:_WORDS]] for words in _sample(rows, setup)]
    tokenizer, stock = setup.tokenizer, as_saved(setup.tokenizer.for_words, setup.config.model_type)
    pieces = iter(word_pieces(tokenizer, list(chain(*sentences)), _CHARACTERS))
    ours = [[tokenizer.cls_id, *chain(*islice(pieces, len(words))), tokenizer.sep_id] for words in sentences]
    _compare(ours, stock(sentences, is_split_into_words=True, verbose=False)["input_ids"], setup)


def _compare(ours: Sequence[Sequence[int]], stock: Sequence[Sequence[int]], setup: TextSetup) -> None:
    advice = f"a model that is fine-tuned from {setup.location} would not score in use what it scores here"
    hold_to_stock(ours, stock, setup.tokenizer, AS_SAVED, advice)


def _check_known(rows: Rows, setup: TextSetup) -> None:
    texts = [" ".join(text[:_CHARACTERS] for text in row[:_WORDS])[:_CHARACTERS] for row in _evenly(rows)]
    advice = f"use a model that was made for such text, or adapt {setup.location} to it with --new-tokenizer"
    shares = unknown_shares(texts, setup.tokenizer)
    if check_known(*shares, "the examples", advice, warns=setup.tokenizer not in _warned):
        _warned.add(setup.tokenizer)


def _sample(rows: Rows, setup: TextSetup) -> Rows:
    """Tokenizers differ most around their added tokens, which few rows may have."""
    added = re.compile("|".join(map(re.escape, setup.tokenizer.added_tokens)))
    with_added = (row for row in rows if any(added.search(text, 0, _CHARACTERS) for text in row))
    return [*_evenly(rows), *islice(with_added, _WITH_ADDED)]


def _evenly(rows: Rows) -> Rows:
    return rows[:: -(-len(rows) // _EVENLY)]
