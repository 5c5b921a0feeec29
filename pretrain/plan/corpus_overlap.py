"""How much of some text was in the training text of the run that made a model."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.config.phases import phases_of
from pretrain.config.request import Request
from pretrain.config.settings import Settings
from pretrain.data import EvalSet, Tokenizer, TrainingData
from pretrain.data.arrays import offsets_of
from pretrain.data.cache import cache_folder
from pretrain.data.corpus.build import corpus_key
from pretrain.data.overlap import Passages, passage_size
from pretrain.data.read.find_files import File, evaluation_files, merged, training_files
from pretrain.data.sampling.samples import Samples
from pretrain.data.tokenize.choose import find_tokenizer
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.parallel.log_lines import quietly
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
    return _share(model, lambda _, size: Passages(samples.text(size), size), group)


def _share(model: SavedModel, make_passages: Callable[[Tokenizer, int], Passages], group: Group) -> float | None:
    if not model.record:
        return None
    log.info("Looking for the scored text in the corpus of %s", model.location)
    opened = None
    # What the run said of its data, such as that test.txt is left out, would seem to be about the scored text.
    with suppress(UserError), quietly():
        opened = _training_text(model.location, model.record, group)
    if not opened:
        log.info("That corpus is not at hand, so the overlap is unknown")
        return None
    data, sources = opened

    def search() -> float | None:
        passages = make_passages(data.tokenizer, passage_size(data.token_counts, data.tokenizer))
        is_found = np.any([source.holds(passages) for source in sources], axis=0)
        return float(is_found.mean()) if len(passages) else None

    with suppress(UserError):  # a damaged corpus does not cost the scores
        return group.on_root(search)
    return None


def _training_text(location: str, record: dict[str, Any], group: Group) -> tuple[TrainingData, list[Samples]] | None:
    """The first phase's data and the sources of all that have begun, if they are still what the run had."""
    plan = Plan.load(record)
    stored = StoredRun(Checkpoint(Path(location), record), plan, plan.settings, is_parent=False)
    begun = sum(phase.first_step < max(1, record["step"]) for phase in plan.phases)
    phases = phases_of(plan.settings)[:begun]
    tokenizer: dict[str, Any] = {"tokenizer": location, "vocab_size": None, "tokenizer_type": None}
    if not _is_at_hand(record, [each.model_copy(update=tokenizer) for each in phases], group):
        return None
    data, blends, _ = load_phases(phases, tokenizer, Request.of({}), stored, group)
    later = [blend.fingerprint for blend in blends[1:]]
    if (data.fingerprint, later) != (plan.identity.data, plan.identity.phases[1:begun]):
        return None
    return data, list({each.fingerprint: each for blend in blends for each in blend.sources}.values())


def _is_at_hand(record: dict[str, Any], phases: Sequence[Settings], group: Group) -> bool:
    """Whether opening the run's data needs no download, and little tokenizing."""
    first, cache = phases[0], cache_folder(phases[0].cache_dir, group)
    on_hub = {each for phase in phases for each in (*phase.data, *phase.eval_data) if not Path(each).is_absolute()}
    if on_hub and not group.on_root(lambda: bool(cached_corpora(record, cache))):
        return False
    tokenizer = find_tokenizer([], first, cache, group)
    readings = [(phase, training_files(phase, group, [first.output_dir])) for phase in phases]
    if first.eval_data:
        listed = evaluation_files(first.eval_data, first, group, [first.output_dir])
        readings.append((first.model_copy(update={"deduplicate": False}), listed))
    wanted, cached = set[File](), set[File]()
    for settings, listed in readings:
        for files in (merged(listed), *listed):
            wanted.update(raw := [file for file in files if not file.is_prepared])
            cached.update(raw if (cache / "corpora" / corpus_key(raw, settings, tokenizer)).exists() else ())
    return group.on_root(lambda: sum(file.size for file in wanted - cached) <= _MOST_TO_TOKENIZE)
