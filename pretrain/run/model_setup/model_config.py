"""The configuration that a run's settings ask for. Each of them is applied, refused or named in a warning."""

import logging
from typing import Any

from pretrain.config.settings import Settings, flag
from pretrain.errors import UserError
from pretrain.model import ModelConfig, parse_config
from pretrain.model.config import SHAPE
from pretrain.model.families.table import PRESETS, family_of, named_values, unused_entries
from pretrain.model.io import pretrained
from pretrain.model.transfer.tables import check_transfer

log = logging.getLogger(__name__)


def check_flags(settings: Settings, quiet: bool) -> None:
    """What needs no model to be seen."""
    for name in ("extend_vocab", "new_tokenizer"):
        if getattr(settings, name) and not settings.init_from:
            raise UserError(f"{flag(name)} needs --init-from: a new model's vocabulary is made for its data already")
    if settings.extend_vocab and settings.new_tokenizer:
        raise UserError("give --extend-vocab or --new-tokenizer, not both")
    if settings.resize and not (settings.init_from and settings.model):
        raise UserError("--resize needs --init-from, the trained model, and --model, the new shape")
    if settings.head_steps and not settings.init_from:
        raise UserError("--head-steps needs --init-from: a new model's heads train with the rest of it")
    if settings.init_from and settings.weight_init != Settings.model_fields["weight_init"].default and not quiet:
        log.warning("--weight-init %s has no effect: the weights come from --init-from", settings.weight_init)


def choose(
    settings: Settings, base: ModelConfig | None, name: str | None, conventions: int, resuming: bool
) -> ModelConfig:
    """`base` is that of the model which is continued, and `name` what --model says."""
    values = named_values(name or "tiny") if name or base is None else {}
    if base is None:
        config = parse_config(values, name or "tiny")
    else:
        config = _changed(base, values, settings, conventions) if values else base
    if settings.new_tokenizer and "vocab_size" not in values:
        config = parse_config(config.model_dump(exclude={"vocab_size"}))
    config = config.with_rope_theta(settings.global_rope_theta, settings.local_rope_theta)
    if settings.max_positions:
        config = config.with_max_length(settings.max_positions)
    pretrained.check_length(config, settings.max_seq_length, "; --max-positions gives it more")
    if not resuming:
        _warn_of_no_effect(settings, config, values)
    return config.with_dropout(settings.dropout)


def _changed(base: ModelConfig, values: dict[str, Any], settings: Settings, conventions: int) -> ModelConfig:
    """`base`, with all that --model says. Token ids are left out, since they follow the tokenizer."""
    both = f"--model {settings.model} is not the shape of --init-from {settings.init_from}"
    kind = values.get("model_type", base.model_type)
    if settings.model in PRESETS and settings.resize and PRESETS[settings.model].encoder is family_of(base).encoder:
        kind = base.model_type  # BERT's presets serve every model with its maths
    if kind != base.model_type:
        raise UserError(f"{both}: one is a {kind} model and the other a {base.model_type} model, so drop --model")
    values = {name: value for name, value in values.items() if not name.endswith("_token_id")} | {"model_type": kind}
    depth = values.get("num_hidden_layers", base.num_hidden_layers)
    own = base.stock_values()
    if (kinds := own.get("layer_types")) and depth != base.num_hidden_layers and isinstance(depth, int):
        own["layer_types"] = (kinds * min(depth, 256))[:depth]
    config = parse_config(own | values, str(settings.model))
    differing = [name for name, value in base if getattr(config, name, value) != value]
    reshaped = [name for name in differing if name in SHAPE]
    if reshaped and not settings.resize:
        raise UserError(f"{both} ({', '.join(reshaped)}): drop one, or add --resize")
    if settings.resize:
        if not (base.on_fast_path and config.on_fast_path):
            raise UserError(f"--resize needs a model on the fast path, and this {base.title} model is not")
    elif conventions == 1:
        if differing:
            log.warning("--model has no effect on %s: with --conventions 1, --init-from decides", ", ".join(differing))
        return base
    else:
        check_transfer(base, config, both)
    return config


def _warn_of_no_effect(settings: Settings, config: ModelConfig, values: dict[str, Any]) -> None:
    if unused := unused_entries(config, values):
        log.warning("in --model %s, these have no effect on %s: %s", settings.model, config.title, ", ".join(unused))
    windows = [config.window(depth) for depth in range(config.num_hidden_layers)]
    for name, layers in (("global", windows.count(None)), ("local", len(windows) - windows.count(None))):
        if getattr(settings, f"{name}_rope_theta") and not layers:
            log.warning("--%s-rope-theta has no effect: the model has no %s layer", name, name)
