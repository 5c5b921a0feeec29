"""Co-occurrence counts of words, and the word vectors and linear predictors that are computed from them."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

_NEAR = (-1, 1, -2, 2)  # offsets that are counted one by one: they tell a word's grammar
_FAR = (*range(-10, -2), *range(3, 11))  # and those counted together, which tell its topic
_SPARE_DIMENSIONS, _ROUNDS = 32, 4  # of the subspace iteration
_RIDGE = 0.3


class Cooccurrence:
    """`ids` are sequences end to end, and `positions` their places in them. No pair crosses from one to the next."""

    def __init__(self, ids: NDArray[np.int64], positions: NDArray[np.int64], vocab_size: int) -> None:
        self._frequencies = torch.from_numpy(np.bincount(ids, minlength=vocab_size)).float()[:, None]
        self._near = {offset: _count(ids, positions, [offset], vocab_size) for offset in _NEAR}
        self._far = _count(ids, positions, _FAR, vocab_size)

    def word_vectors(self, dimensions: int, generator: torch.Generator) -> Tensor:
        """[words, dimensions]: the principal components of the words' profiles, with a root mean square of 1 each.

        A profile has length 1, and an entry for each context: the root of that context's share among the word's, with
        common contexts weighted less. Frequent words weigh more in the components. An unseen word gets zeros.
        """
        words = len(self._frequencies)
        # The profiles are blocks side by side, each rows * roots * columns.T. Only the factors are ever made.
        blocks, squares = [], torch.zeros(words, 1)
        sides = [(counts, self._near[-offset]) for offset, counts in self._near.items()]
        for counts, transposed in [*sides, (self._far, self._far)]:
            of_context = _row_sums(transposed)
            rows = (_row_sums(counts) + 1).rsqrt()
            columns = (of_context / of_context.sum().clamp(min=1) + 1e-5) ** -0.25
            squares += rows.square() * (counts @ columns.square())
            blocks.append((rows, counts.sqrt(), columns, transposed.sqrt()))
        lengths = torch.where(squares > 0, squares.sqrt(), 1)
        weights = (self._frequencies + 1) ** 0.25
        shares = weights.square() / weights.square().sum()

        def times_gram(x: Tensor) -> Tensor:
            """M @ M.T @ x, where M is the profiles less their mean, with weighted rows."""
            x = weights * x
            x, y = (x - shares * x.sum(0)) / lengths, torch.zeros_like(x)
            for rows, roots, columns, transposed in blocks:
                y.addcmul_(rows, roots @ (transposed @ (rows * x)).mul_(columns.square()))
            y /= lengths
            return weights * (y - shares.T @ y)

        image = torch.randn(words, min(words, dimensions + _SPARE_DIMENSIONS), generator=generator)
        for _ in range(_ROUNDS):
            basis = torch.linalg.qr(image).Q.contiguous()
            image = times_gram(basis)
        values, turns = (
            each.flip(-1)[..., :dimensions].float() for each in torch.linalg.eigh((basis.T @ image).double())
        )
        vectors = basis @ turns * values.clamp(min=0) ** 0.25 * (squares > 0)
        return F.pad(F.normalize(vectors, dim=1) * math.sqrt(dimensions), (0, dimensions - len(values)))

    def guess(self, vectors: Tensor, offset: int) -> Tensor:
        """The matrix G for which `vectors[a] @ G @ vectors[b]` says how much likelier word a is with b at `offset`.

        It is the pairs' covariance, whitened on both sides: to first order, their pointwise mutual information.
        """
        counts, means, covariances = self._near[offset], [], []
        total = counts.values().sum().clamp(min=1)
        for side in (counts, self._near[-offset]):
            weighted = vectors * (_row_sums(side) / total)
            means.append(mean := weighted.sum(0))
            covariances.append(vectors.T @ weighted - mean.outer(mean) + _RIDGE * torch.eye(len(mean)))
        joint = vectors.T @ (counts @ vectors) / total - means[0].outer(means[1])
        result: Tensor = torch.linalg.solve(covariances[1], torch.linalg.solve(covariances[0], joint), left=False)
        return result


def _count(ids: NDArray[np.int64], positions: NDArray[np.int64], offsets: Iterable[int], words: int) -> Tensor:
    """Sparse [word, other]: how often the other stands at one of these offsets from the word."""
    narrow: NDArray[Any] = ids.astype(np.uint32 if words < 1 << 16 else np.uint64)  # narrow numbers sort faster
    cells = []
    for offset in offsets:
        before, after = narrow[: -abs(offset)], narrow[abs(offset) :]
        word, other = (before, after) if offset > 0 else (after, before)
        cells.append((word * words + other)[positions[abs(offset) :] >= abs(offset)])
    distinct, counts = np.unique(np.concatenate(cells), return_counts=True)
    starts = np.searchsorted(distinct, np.arange(words + 1, dtype=narrow.dtype) * words)
    rows, columns = (torch.from_numpy(each.astype(np.int32)) for each in (starts, distinct % words))
    values = torch.from_numpy(counts).float()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
        return torch.sparse_csr_tensor(rows, columns, values, (words, words), check_invariants=False)


def _row_sums(counts: Tensor) -> Tensor:
    """[rows, 1]"""
    return counts @ torch.ones(counts.shape[1], 1)
