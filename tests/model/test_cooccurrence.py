"""Word vectors and guesses against dense algebra on pairs counted one by one."""

import numpy as np
import pytest
import torch

from pretrain.model.init.cooccurrence import Cooccurrence

WORDS = 30


@pytest.fixture(scope="module")
def text():
    """Chains in which each word has favourite successors. The last word never occurs."""
    rng = np.random.default_rng(0)
    following, sequences = rng.dirichlet(np.full(WORDS - 1, 0.2), WORDS - 1), []
    for length in rng.integers(1, 30, 200):
        sequences.append(words := [rng.integers(WORDS - 1)])
        while len(words) < length:
            words.append(rng.choice(WORDS - 1, p=following[words[-1]]))
    return sequences


def company_of(text, words=WORDS):
    return Cooccurrence(np.concatenate(text), np.concatenate([np.arange(len(each)) for each in text]), words)


def pairs(text, *offsets):
    return np.array([(s[i], s[i + o]) for s in text for i in range(len(s)) for o in offsets if 0 <= i + o < len(s)]).T


def test_word_vectors_are_the_principal_components_of_the_profiles(text):
    blocks = []
    for offsets in [-1], [1], [-2], [2], [each for each in range(-10, 11) if abs(each) > 2]:
        np.add.at(counts := np.zeros((WORDS, WORDS)), tuple(pairs(text, *offsets)), 1)
        blocks.append(np.sqrt(counts / (counts.sum(1)[:, None] + 1)) / (counts.sum(0) / counts.sum() + 1e-5) ** 0.25)
    profiles = np.hstack(blocks)
    profiles[:-1] /= np.linalg.norm(profiles[:-1], axis=1, keepdims=True)
    weights = (np.bincount(np.concatenate(text), minlength=WORDS) + 1) ** 0.25
    left, values, _ = np.linalg.svd(weights[:, None] * (profiles - np.average(profiles, 0, weights**2)))
    expected = left[:-1, :6] * values[:6] ** 0.5
    expected /= np.sqrt(np.square(expected).mean(1, keepdims=True))
    vectors = company_of(text).word_vectors(6, torch.Generator().manual_seed(0)).numpy()
    np.testing.assert_allclose(vectors[:-1] @ vectors[:-1].T, expected @ expected.T, atol=2e-3)
    assert not vectors[-1].any()


@pytest.mark.parametrize("offset", [-1, 1, 2])
def test_a_guess_is_the_whitened_covariance_of_the_pairs(text, offset):
    vectors = torch.randn(WORDS, 4, generator=torch.Generator().manual_seed(0))
    covariance = np.cov(np.hstack(vectors.numpy()[pairs(text, offset)]).T, bias=True)
    word, other = (np.linalg.inv(part + 0.3 * np.eye(4)) for part in (covariance[:4, :4], covariance[4:, 4:]))
    np.testing.assert_allclose(company_of(text).guess(vectors, offset), word @ covariance[:4, 4:] @ other, atol=1e-5)


def test_a_vocabulary_whose_pairs_overflow_32_bits(text):
    vectors, shift = torch.randn(WORDS, 4, generator=torch.Generator().manual_seed(0)), 70_000
    far = company_of([np.add(each, shift) for each in text], WORDS + shift)
    shifted = torch.cat([torch.zeros(shift, 4), vectors])
    torch.testing.assert_close(far.guess(shifted, 1), company_of(text).guess(vectors, 1))


@pytest.mark.parametrize("text", [[[3]], [[3, 3]], [[1, 2, 3], [4]]])
def test_hardly_any_text_and_more_dimensions_than_words(text):
    company = company_of(text)
    vectors = company.word_vectors(40, torch.Generator().manual_seed(0))
    assert vectors.shape == (WORDS, 40) and vectors.isfinite().all() and company.guess(vectors, -2).isfinite().all()
