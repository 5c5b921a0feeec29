"""What the rules need to know of a run's text: how often it has been seen, and whether it gives its masks away."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from pretrain.data import Tokenizer
from pretrain.data.arrays import draw
from pretrain.data.sampling.samples import Samples
from pretrain.plan.phase import Phase
from pretrain.plan.phase_data import Blend
from pretrain.run.health.facts import PhaseFacts

_SAMPLES, _TOKENS = 16, 256  # of each source, and of each sequence in them
_FEWEST_PAIRS = 30
_LONGEST_WORD = 32  # letters


def phase_facts(phases: Sequence[Phase], blends: Sequence[Blend]) -> tuple[PhaseFacts, ...]:
    """A text keeps its count of epochs from phase to phase, at any sequence length and in any mixture."""
    passes: dict[str, float] = defaultdict(float)
    found = []
    for phase, blend in zip(phases, blends, strict=True):
        seen = sum(passes[source.fingerprint] * len(source) for source in blend.sources)
        found.append(PhaseFacts(phase.first_step, phase.ramp, blend.samples_per_epoch, seen / blend.samples_per_epoch))
        for source, share in zip(blend.sources, blend.shares, strict=True):
            passes[source.fingerprint] += (
                phase.ramp.samples(phase.steps) * share / sum(blend.shares) / max(1, len(source))
            )
    return tuple(found)


def overlap_of(blends: Sequence[Blend], tokenizer: Tokenizer) -> float:
    """That of the source in which it is highest."""
    sources = {source.fingerprint: source for blend in blends for source in blend.sources if len(source)}
    return max(overlap(_passages(source, tokenizer)) for source in sources.values())


def overlap(passages: Iterable[str]) -> float:
    """The share of words that begin with the end of the word before, as the windows that slide over a sequence do.

    The common part must be half of the word or more, so that two neighbours spell all of it, and have one size
    throughout. Repeats of a word do not count. It looks at words, as a tokenizer may cut a window into pieces.
    A passage's first and last word may be such pieces, and are left out.
    """
    pairs = [pair for passage in passages for pair in pairwise(re.findall(r"\w+", passage)[1:-1])]
    sizes = Counter(
        size
        for one, other in pairs
        if one != other and len(one) == len(other) <= _LONGEST_WORD
        for size in range(-(-len(one) // 2), len(one))
        if one[-size:] == other[:size]
    )
    return max(sizes.values(), default=0) / max(len(pairs), _FEWEST_PAIRS)


def _passages(source: Samples, tokenizer: Tokenizer) -> list[str]:
    numbers = np.unique(np.linspace(0, len(source) - 1, _SAMPLES).astype(np.int64))
    batch = source.batch(numbers, draw(0, numbers), False, lambda drawn: drawn.batch)
    batch.input_ids[batch.targets] = batch.labels  # shards come masked
    sequences = (batch.input_ids[start:end][:_TOKENS] for start, end in pairwise(batch.offsets))
    return [tokenizer.decode(ids[tokenizer.ordinary[ids]]) for ids in sequences]
