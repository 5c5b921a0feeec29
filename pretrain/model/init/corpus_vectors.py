"""For initialisation from corpus statistics: word vectors, and heads that predict a word from its neighbours."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.data import TrainingData
from pretrain.model.init.cooccurrence import Cooccurrence

_OFFSETS = (-1, 1, -2, 2)
_WORD_SCALE = 0.1  # the root mean square of the word vectors, at a width of 128
_GUESS_GAIN = 6.0
_MOST_TOKENS, _MOST_DIMENSIONS = 1 << 22, 256  # these bound the time that counting takes, whatever the corpus and model


def offset_of(head: int) -> int:
    """Where a head looks. Heads are numbered through all layers."""
    return _OFFSETS[head % len(_OFFSETS)]


def word_scale(width: int) -> float:
    """It keeps the spread of the logits as the width grows."""
    return _WORD_SCALE * float((128 / max(128, width)) ** 0.5)


class CorpusVectors:
    """Vectors that are similar for words in similar contexts, projected into `channels` of the residual stream."""

    def __init__(self, data: TrainingData, sample_length: int, words: int, channels: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed + 1)
        self._counts = Cooccurrence(*data.text(max(1, _MOST_TOKENS // sample_length)), words)
        self._vectors = vectors = self._counts.word_vectors(min(channels, _MOST_DIMENSIONS), generator)
        # Unseen words get random vectors. With a short one, [MASK] would be all position, and every head would see it.
        unseen = ~vectors.any(dim=1)
        vectors[unseen] = torch.randn(int(unseen.sum()), vectors.shape[1], generator=generator)
        # A random rotation gives every channel the same share of the strong dimensions.
        self._basis = torch.linalg.qr(torch.randn(channels, vectors.shape[1], generator=generator)).Q
        self._basis *= math.sqrt(channels / vectors.shape[1])

    def table(self, scale: float) -> Tensor:
        """[words, channels], with this root mean square."""
        result: Tensor = scale * self._vectors @ self._basis.T
        return result

    def add_guesses(self, values: Tensor, mixer: Tensor, heads: int) -> None:
        """Have each head of the first layer map the word that it looks at to the one to be expected beside it.

        `values` is [width, channels], of the projection to the heads, and `mixer` [channels, width], of that from them.
        """
        size, basis = len(values) // heads, F.normalize(self._basis, dim=0)
        guesses = [torch.linalg.svd(self._counts.guess(self._vectors, offset)) for offset in _OFFSETS[:heads]]
        for head in range(heads):  # heads with one offset share out its map, the strongest directions first
            turn, which = divmod(head, len(_OFFSETS))
            left, strengths, right = guesses[which]
            part = slice(turn * size, (turn + 1) * size)
            roots = (_GUESS_GAIN * strengths[part]).sqrt()
            rows = slice(head * size, head * size + len(roots))
            values[rows] += roots[:, None] * right[part] @ basis.T
            mixer[:, rows] += basis @ left[:, part] * roots
