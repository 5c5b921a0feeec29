"""The micro-batch: what the data hands to the model."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Batch:
    """Sequences laid end to end, with no padding. A sequence attends to itself only. It may hold no sequence."""

    input_ids: NDArray[np.int64]  # [tokens], after masking
    token_type_ids: NDArray[np.int64]  # [tokens]
    position_ids: NDArray[np.int64]  # [tokens], from 0 in each sequence
    offsets: NDArray[np.int64]  # [sequences + 1]: sequence i is offsets[i]:offsets[i + 1], and is never empty
    targets: NDArray[np.int64]  # [targets], ascending indices into the tokens
    labels: NDArray[np.int64]  # [targets]
    pair_labels: NDArray[np.int64]  # [sequences], 1 for a random second segment; empty without the sentence task
    # [tokens] of random bits for an objective that draws on the device, and -1 at padding; empty for any other
    noise: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def tokens(self) -> int:
        return len(self.input_ids)
