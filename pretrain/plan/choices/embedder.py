"""The settings of --objective contrastive that differ from those of masked words."""

import math
from collections.abc import Sequence

from pretrain.config.phases import phases_of
from pretrain.config.settings import LENGTHS, Settings
from pretrain.model import ModelConfig
from pretrain.model.io.sentence_transformers import length_in
from pretrain.parallel import Group
from pretrain.plan.choices.amount import planned_tokens
from pretrain.plan.choices.open_settings import OpenSettings
from pretrain.plan.phase_data import Blend

_LONGEST = 512
_FEWEST_TOKENS, _MOST_TOKENS, _MOST_EPOCHS = 500_000, 100_000_000, 4
_SMALLEST_BATCH = 8


def choose_length(settings: OpenSettings, config: ModelConfig, group: Group) -> None:
    """Collective."""
    if phases_of(settings.values)[0].embeds and settings.are_open("max_seq_length"):
        own = group.on_root(lambda: length_in(config.sentence_files)) or _LONGEST
        length = max(8, min(own, config.max_length, _LONGEST))
        settings.choose("passages", f"passages of {length} tokens", "the model reads so many", max_seq_length=length)


def choose_training(settings: OpenSettings, blends: Sequence[Blend], budget: float | None, ranks: int) -> None:
    """What it chooses is settled, so the choices for masked words leave it alone."""
    first = phases_of(settings.values)[0]
    if not first.embeds:
        return
    sizes = [blend.samples_per_epoch * first.max_seq_length for blend in blends]
    if not any(settings.values[name] for name in (*LENGTHS, "phases")):
        epochs = float(f"{min(_MOST_TOKENS / sizes[0], max(1, min(_FEWEST_TOKENS / sizes[0], _MOST_EPOCHS))):.2g}")
        why = "no length was given. Set another with --epochs, --max-tokens, --max-steps or --budget-minutes"
        settings.choose("length", f"{epochs:g} epoch{'s' * (epochs != 1)}", why, epochs=epochs)
    if settings.are_open("global_batch_size") and not first.initial_batch_size:
        tokens = budget or planned_tokens(phases_of(settings.values), Settings.model_validate(settings.values), sizes)
        size = 2 ** int(math.log2(max(_SMALLEST_BATCH, math.sqrt(tokens) / first.max_seq_length)))
        size = max(size, ranks * (first.gradient_accumulation_steps or 1))
        settings.choose(
            "batch", f"batches of {size:,}", "the negatives do not come from the batch", global_batch_size=size
        )
    if settings.are_open("optimizer"):
        settings.choose("optimizer", "muon", "it learns the vectors in fewer steps than Adam", optimizer="muon")
    settings.fill(dropout=0.0, weight_decay=0.0, beta1=0.9, beta2=0.98, epsilon=1e-8, warmup_proportion=0.05)
    settings.fill(**{"teacher_weight": 0.5} if first.teacher else {})
    settings.settled |= {"global_batch_size", "optimizer", "dropout", "beta1", "beta2", "epsilon", "warmup_proportion"}
