"""An objective's scores on held-out text."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pretrain.data import EvalSet
from pretrain.model import Inputs
from pretrain.parallel import Group

if TYPE_CHECKING:
    from pretrain.objectives.objective import Objective


def score(
    objective: "Objective",
    eval_set: EvalSet,
    group: Group,
    batch_size: int,
    *,
    limit: int | None = None,
    unigram: NDArray[np.float64] | None = None,
    stop: Callable[[], bool] = lambda: False,
    progress: Callable[[], None] = lambda: None,
) -> tuple[dict[str, float], int] | None:
    """Collective. The means over all ranks, as columns of metrics, and the count of targets.

    `unigram` holds the words' log probabilities. Returns None if `stop` returns true on any rank.
    """
    first = f"eval_{objective.loss_names[0]}"
    totals: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2), {first: np.zeros(2)})
    batches = eval_set.batches(group.rank, group.size, batch_size, limit, objective.corrupt)
    while True:
        batch = next(batches, None)
        working, stopping = group.sum([batch is not None, stop()])
        if not working:
            break
        if stopping:
            return None
        if batch is not None and batch.tokens:
            with objective.evaluating():
                for name, pair in objective.evaluation_sums(Inputs.of(batch, objective.device)).items():
                    totals[f"eval_{name}"] += pair
            if unigram is not None:  # what word frequencies alone score on the same targets
                totals["unigram_loss"] += (-unigram[batch.labels].sum(), len(batch.labels))
        progress()
    names = list(dict.fromkeys(name for each in group.gather(list(totals)) for name in each))
    sums = np.reshape(group.sum([each for name in names for each in totals[name]]), (-1, 2)).tolist()
    means = {name: total / (count or np.nan) for name, (total, count) in zip(names, sums, strict=True)}
    return means | objective.derived(means), int(sums[0][1])
