"""The configuration of a run's model: a preset, a config.json, that of --init-from, or the stored one."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pretrain.config.phases import without
from pretrain.config.request import Request
from pretrain.config.settings import Settings
from pretrain.data import Tokenizer
from pretrain.errors import UserError
from pretrain.model import ModelConfig, parse_config
from pretrain.model.config import SHAPE
from pretrain.model.families.table import PRESETS, family_of, named_values, unused_entries
from pretrain.model.io import pretrained, sentence_transformers
from pretrain.model.io.huggingface import read_stock_config
from pretrain.model.pooling import Pooling, pooling_files
from pretrain.model.size import copies_in_training, require_room
from pretrain.model.transfer.tables import check_transfer
from pretrain.parallel import Group
from pretrain.plan.resume import StoredRun
from pretrain.store.locate import SavedModel, find_source
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """What --init-from names. A resumed run needs nothing of it."""

    saved: SavedModel
    config: ModelConfig

    def setting(self, name: str) -> Any:
        """Of the run that made it, or None if none did. That run's checkpoints may have been deleted."""
        if self.saved.record:
            return self.saved.record["settings"][name]
        run = RunFolder(Path(self.saved.location).parent)
        is_of_run = Path(self.saved.location) == run.model and run.config.is_file() and run.status.is_file()
        return Request.of({}, str(run.config)).file.values.get(name) if is_of_run else None


def find_origin(name: str, group: Group) -> Origin:
    """Collective. An unfinished run is refused, so that a second run cannot start from half of the first."""
    saved = SavedModel(*group.on_root(lambda: find_source(name, only_finished=True)))
    return Origin(saved, parse_config(group.on_root(lambda: read_stock_config(saved.location).model_dump())))


def new_config(settings: Settings, origin: Origin | None, group: Group) -> ModelConfig:
    """Collective. Its vocabulary is not yet settled, and it has its own dropout."""

    def choose() -> dict[str, Any]:
        values = named_values(settings.model) if settings.model else {}
        config = _with_flags(origin.config if origin else None, values, settings)
        if settings.new_tokenizer and "vocab_size" not in values:
            config = parse_config(config.model_dump(exclude={"vocab_size"}))
        if unused := unused_entries(config, values):
            names = ", ".join(unused)
            log.warning("in --model %s, these have no effect on %s: %s", settings.model, config.title, names)
        return config.model_dump(exclude_unset=True)

    config = parse_config(group.on_root(choose))
    return _as_sentence_model(config, origin, settings, group) if origin else config


def resumed_config(settings: Settings, stored: StoredRun, group: Group) -> ModelConfig:
    """Collective. The stored one, unless --model names another or a file, which is then read and compared with it."""

    def choose() -> dict[str, Any]:
        name, kept = settings.model, parse_config(stored.plan.identity.model)
        if not name or (name == stored.plan.model.model and not Path(name).exists()):
            return _with_flags(kept, {}, settings).model_dump(exclude_unset=True)
        config = _with_flags(kept if settings.init_from else None, named_values(name), settings)
        return config.model_dump(exclude_unset=True)

    return pretrained.with_sentence_files(parse_config(group.on_root(choose)), str(stored.checkpoint.path), group)


def own_dropout(config: ModelConfig, stored: StoredRun | None, group: Group) -> dict[str, float]:
    """Collective. The rates that the model is saved with, which fine-tuning uses. A run's --dropout is its own."""
    return group.on_root(lambda: (read_stock_config(str(stored.checkpoint.path)) if stored else config).dropout_rates)


def with_vocabulary(config: ModelConfig, tokenizer: Tokenizer, settings: Settings) -> ModelConfig:
    files = sentence_transformers.with_case(config.sentence_files, tokenizer.lowers_case)
    config = config.model_copy(update={"sentence_files": files})
    if settings.init_from and not settings.new_tokenizer:
        return config.model_copy(update={"vocab_size": max(config.vocab_size, tokenizer.vocab_size)})
    if "vocab_size" not in config.model_fields_set:
        config = config.model_copy(update={"vocab_size": tokenizer.vocab_size})
    pretrained.check_vocabulary(config, tokenizer)
    config = config.with_tokens(tokenizer.pad_id, tokenizer.cls_id, tokenizer.sep_id, tokenizer.mask_id)
    if settings.max_positions:  # RoBERTa's first position follows its padding id
        config = config.with_max_length(settings.max_positions)
    pretrained.check_length(config, settings.max_seq_length)
    return config


def for_objective(config: ModelConfig, settings: Settings, group: Group) -> ModelConfig:
    """Collective. A plain encoder that learns to embed becomes a sentence-transformers model, of mean pooling."""
    has_pooling = group.on_root(lambda: bool(config.sentence_files))
    if has_pooling and not settings.embeds:
        log.warning(
            "%s is a sentence-transformers model, and the result will be one too. Masked training alone can make its "
            "vectors worse: use --objective contrastive, or follow it with `pretrain finetune --task search`",
            settings.init_from,
        )
    if has_pooling or not settings.embeds:
        return config
    files = pooling_files(Pooling(), config.hidden_size, settings.max_seq_length)
    return config.model_copy(update={"sentence_files": files})


def require_room_to_train(config: ModelConfig, zero: bool | None, device: torch.device, group: Group) -> None:
    """Collective. Rank 0 also copies the weights and moments to save them."""
    on_each = 1 if device.type == "cuda" else copies_in_training(zero, group.size)
    require_room(config, group, copies=on_each, more_on_root=3)


def _with_flags(base: ModelConfig | None, values: dict[str, Any], settings: Settings) -> ModelConfig:
    """`base` is that of a model which is continued, and `values` are what --model says."""
    if base is None:
        config = parse_config(values, str(settings.model))
    else:
        config = _changed(base, values, settings) if values else base
    config = config.with_rope_theta(settings.global_rope_theta, settings.local_rope_theta)
    if settings.max_positions:
        config = config.with_max_length(settings.max_positions)
    return config


def _changed(base: ModelConfig, values: dict[str, Any], settings: Settings) -> ModelConfig:
    """`base`, with all that --model says. Token ids are left out, since they follow the tokenizer."""
    both = f"--model {settings.model} is not the shape of --init-from {settings.init_from}"
    kind = values.get("model_type", base.model_type)
    if settings.model in PRESETS and settings.resize and PRESETS[settings.model].encoder is family_of(base).encoder:
        kind = base.model_type  # BERT's presets serve every model that computes as BERT does
    if kind != base.model_type:
        raise UserError(f"{both}: one is a {kind} model and the other a {base.model_type} model, so drop --model")
    values = without(values, *(name for name in values if name.endswith("_token_id"))) | {"model_type": kind}
    depth = values.get("num_hidden_layers", base.num_hidden_layers)
    own = base.stock_values()
    if (kinds := own.get("layer_types")) and depth != base.num_hidden_layers and isinstance(depth, int):
        own["layer_types"] = (kinds * min(depth, 256))[:depth]
    config = parse_config(own | values, str(settings.model))
    if settings.resize:
        if not (base.on_fast_path and config.on_fast_path):
            raise UserError(f"--resize needs a model on the fast path, and this {base.title} model is not")
        return config
    if reshaped := [name for name, value in base if name in SHAPE and getattr(config, name, value) != value]:
        raise UserError(f"{both} ({', '.join(reshaped)}): drop one, or add --resize")
    check_transfer(base, config, both)
    return config


def _as_sentence_model(config: ModelConfig, origin: Origin, settings: Settings, group: Group) -> ModelConfig:
    """Collective."""
    if not (files := pretrained.with_sentence_files(config, origin.saved.location, group).sentence_files):
        return config
    if config.hidden_size != origin.config.hidden_size:
        log.warning("the pooling of %s is for another width, so the result is a plain encoder", settings.init_from)
        return config
    length = settings.max_positions or sentence_transformers.length_in(files)
    if length != sentence_transformers.length_in(files) or (length or 0) > config.max_length:
        files = sentence_transformers.with_length(files, config.max_length)
    return config.model_copy(update={"sentence_files": files})
