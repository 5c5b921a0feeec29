"""How much of some text was in the training text of the run that made a model."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from pretrain.config.phases import phases_of
from pretrain.config.request import Request
from pretrain.config.settings import Settings
from pretrain.data import EvalSet, Tokenizer
from pretrain.data.arrays import offsets_of
from pretrain.data.cache import cache_folder
from pretrain.data.overlap import Passages, passage_size
from pretrain.data.read.find_files import list_files, merged
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.plan.phase_data import load_phases
from pretrain.plan.plan import Plan
from pretrain.plan.resume import StoredRun
from pretrain.store.checkpoints import Checkpoint
from pretrain.store.locate import SavedModel
from pretrain.store.migrations.cached_text import cached_corpora

log = logging.getLogger(__name__)

_MOST_TO_TOKENIZE = 256 << 20  # bytes of raw files, where the cache no longer has their corpus
_SHORTEST_PASSAGE = 8  # tokens; a shorter text is found by chance
_LONGEST_TEXT = 100_000  # characters that are looked for


def share_of_texts(model: SavedModel, texts: Sequence[str], group: Group) -> float | None:
    """Collective. The share of their passages, or None if the model is no run or its corpus is not at hand."""

    def passages(tokenizer: Tokenizer, size: int) -> Passages:
        ids, lengths = tokenizer.encode_flat([" ".join(text[:_LONGEST_TEXT].split()) for text in texts])
        # As for GPT-3, passages are short enough for 95% of the texts to have one.
        size = int(np.clip(np.percentile(lengths, 5), _SHORTEST_PASSAGE, size))
        return Passages([(ids, offsets_of(lengths)[:-1][lengths >= size], lengths[lengths >= size])], size)

    return _share(model, passages, group)


def share_of_samples(model: SavedModel, samples: EvalSet, group: Group) -> float | None:
    """Collective. The same for samples that have the model's tokens."""
    return _share(model, lambda _, size: Passages((each.text(size) for each in samples.sources), size), group)


def _share(model: SavedModel, make_passages: Callable[[Tokenizer, int], Passages], group: Group) -> float | None:
    if not model.record:
        return None
    plan = Plan.load(model.record)
    stored = StoredRun(Checkpoint(Path(model.location), model.record), plan, plan.settings, is_parent=False)
    begun = sum(phase.first_step < max(1, model.record["step"]) for phase in plan.phases)
    phases, tokenizer = phases_of(plan.settings)[:begun], {"tokenizer": model.location, "vocab_size": None}
    with suppress(UserError):
        if _is_at_hand(stored, phases, group):
            data, blends, _ = load_phases(phases, tokenizer | {"tokenizer_type": None}, Request.of({}), stored, group)
            sources = {each.fingerprint: each for blend in blends for each in blend.sources}.values()

            def search() -> float | None:
                passages = make_passages(data.tokenizer, passage_size(data.token_counts, data.tokenizer))
                is_found = np.any([source.holds(passages) for source in sources], axis=0)
                return float(is_found.mean()) if len(passages) else None

            later = [blend.fingerprint for blend in blends[1:]]
            if (data.fingerprint, later) == (plan.identity.data, plan.identity.phases[1:begun]):
                return group.on_root(search)
    log.info("The corpus of %s is not at hand, so its overlap with the scored text is unknown", model.location)
    return None


def _is_at_hand(stored: StoredRun, phases: Sequence[Settings], group: Group) -> bool:
    """Whether opening the run's data needs no download, and little tokenizing."""
    cache = cache_folder(phases[0].cache_dir, group)
    if group.on_root(lambda: bool(cached_corpora(stored.checkpoint.record, cache))):
        return True
    arguments = list(dict.fromkeys(each for phase in phases for each in (*phase.data, *phase.eval_data)))
    if not all(Path(each).is_absolute() for each in arguments):  # a hub's name
        return False
    return sum(file.size for file in merged(list_files(arguments, group)) if not file.is_prepared) <= _MOST_TO_TOKENIZE
