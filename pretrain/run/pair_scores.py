"""--eval-pairs: accuracy on minimal pairs, as a column of each evaluation."""

from collections.abc import Callable
from dataclasses import replace

from pretrain.run.job import Job
from pretrain.tasks.minimal_pairs import pair_accuracy

_AT_ONCE = 64  # pairs for each rank, between two looks for a signal


def score_pairs(job: Job, stop: Callable[[], bool]) -> dict[str, float | None] | None:
    """Collective. None if `stop` says so on any rank."""
    if (pairs := job.pairs) is None:
        return {}
    right, size = 0.0, _AT_ONCE * job.group.size
    for first in range(0, len(pairs), size):
        if job.group.sum([stop()])[0]:
            return None
        part = slice(first, first + size)
        some = replace(pairs, good=pairs.good[part], bad=pairs.bad[part], file_of=pairs.file_of[part])
        right += len(some) * pair_accuracy(some, job.model, job.objective.ops, job.data.tokenizer, job.group).accuracy
    return {"eval_pair_accuracy": round(right / len(pairs), 12)}


def pair_tokens(job: Job) -> int:
    """About how many tokens that passes through the model: a copy of each sentence for each of its tokens."""
    sentences = job.data.tokenizer.encode(job.pairs.good + job.pairs.bad) if job.pairs else []
    return sum(len(ids) * (len(ids) + 2) for ids in sentences)
