"""The queries that are drawn from passages."""

from itertools import pairwise

import numpy as np
import pytest

from pretrain.data import load_tokenizer
from pretrain.data.arrays import draw, offsets_of
from pretrain.data.sampling.queries import draw_queries, rarity_of
from tests.published import stock_tokenizer

SENTENCES = ["The name is bound in the class of an object.", "It is a value that has a type and a name."]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    stock_tokenizer("bert").save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return load_tokenizer(folder)


@pytest.mark.parametrize("seed", range(10))
def test_a_query_lies_in_its_passage_and_does_not_depend_on_the_others(seed, tokenizer):
    rng = np.random.default_rng(seed)
    offsets, keys = offsets_of(rng.choice([1, 2, 7, 30, 200], 12)), draw(seed, np.arange(12))
    ids, rarity = rng.choice(tokenizer.ordinary_ids, offsets[-1]), rarity_of(rng.integers(0, 99, tokenizer.vocab_size))
    owners, starts, lengths = draw_queries(tokenizer, ids, offsets, keys, rarity, 15, 0.5)
    assert set(owners) == set(range(12)) and lengths.min() >= 1 and lengths.max() <= 64
    assert (starts >= offsets[owners]).all() and (starts + lengths <= offsets[owners + 1]).all()
    for number, (first, end) in enumerate(pairwise(offsets)):
        alone = draw_queries(tokenizer, ids[first:end], np.array([0, end - first]), keys[[number]], rarity, 15, 0.5)
        assert (alone.starts + first).tolist() == starts[owners == number].tolist()
        assert alone.lengths.tolist() == lengths[owners == number].tolist()


def test_sentences_are_whole_and_crops_hold_the_rare_word(tokenizer):
    def texts(text, share):
        (ids,) = tokenizer.encode([text])
        rarity = rarity_of(np.where(np.bincount(ids, minlength=tokenizer.vocab_size) == 1, 0, 10**12))
        found = draw_queries(tokenizer, ids, np.array([0, len(ids)]), draw(0, 0), rarity, 15, share)
        return {tuple(ids[start : start + length]) for _, start, length in zip(*found, strict=True)}

    assert texts(" ".join(SENTENCES * 9), 1.0) == set(map(tuple, tokenizer.encode(SENTENCES)))
    (rare,) = tokenizer.encode(["list"])[0]
    crops = texts(" ".join([*SENTENCES * 5, "list", *SENTENCES * 5]), 0.0)
    assert len(crops) > 5 and all(rare in crop and 6 <= len(crop) <= 26 for crop in crops)
