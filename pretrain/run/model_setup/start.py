"""What a run begins from: its configuration, its objective, its tokenizer and its first weights."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pretrain.config.data import PAIRS
from pretrain.config.resume_rules import OnResume
from pretrain.config.settings import Plan, Settings, settings_with
from pretrain.config.yaml_files import read_config
from pretrain.data import Tokenizer, TrainingData
from pretrain.data.tokenize.extend import Pieces, extend_tokenizer
from pretrain.model import Encoder, ModelConfig, Ops, build_model, parse_config
from pretrain.model.families.table import PRESETS
from pretrain.model.io import pretrained, sentence_transformers
from pretrain.model.io.huggingface import read_stock_config
from pretrain.model.size import copies_in_training, require_room
from pretrain.parallel import Group
from pretrain.run.checkpoints.checkpoint import Checkpoint
from pretrain.run.model_setup import first_weights, model_config
from pretrain.run.model_setup.head_fit import fit_new_heads
from pretrain.store.locate import Source, find_source

log = logging.getLogger(__name__)


@dataclass
class Start:
    """Call its methods in the order in which they stand."""

    settings: Settings
    config: ModelConfig  # its vocabulary is not yet settled
    checkpoint: Checkpoint | None  # a resumed run needs nothing else of what it began from
    origin: first_weights.Origin | None  # what --init-from means, for a run that is not resumed
    usual_objective: str | None  # of the run that this one continues
    new_words: Pieces = field(default_factory=dict)

    def objective(self, settings: Settings) -> str:
        is_given = "objective" in settings.model_fields_set
        if settings.pairs and is_given:
            pretrained.check_pairs(self.config)
        name = settings.objective if is_given else self.usual_objective or settings.objective
        return name if self.config.takes_pairs else name.removesuffix(PAIRS)

    def tokenizer_settings(self, settings: Settings, group: Group) -> dict[str, Any]:
        """Collective. The settings of the data that give the tokenizer which the model needs."""
        checkpoint = self.checkpoint
        if checkpoint and group.on_root(lambda: _keeps_its_tokenizer(settings, checkpoint)):
            return {"tokenizer": str(checkpoint.path), "vocab_size": None, "tokenizer_type": None}
        if self._has_own_tokenizer:
            is_open = "vocab_size" in self.config.model_fields_set and not (settings.tokenizer or settings.vocab_size)
            return {"vocab_size": self.config.vocab_size} if is_open else {}
        location = self.origin.location if self.origin else str(checkpoint and checkpoint.path)
        name, tokenizer = pretrained.open_tokenizer(self.config, location, settings, group)
        if settings.extend_vocab:
            name, self.new_words = extend_tokenizer(tokenizer, settings.extend_vocab, settings, group)
        return {"tokenizer": name}

    def final_config(self, tokenizer: Tokenizer) -> ModelConfig:
        config = self.config
        if not self._has_own_tokenizer:
            return config.model_copy(update={"vocab_size": max(config.vocab_size, tokenizer.vocab_size)})
        if "vocab_size" not in config.model_fields_set:
            config = config.model_copy(update={"vocab_size": tokenizer.vocab_size})
        pretrained.check_vocabulary(config, tokenizer)
        config = config.with_tokens(tokenizer.pad_id, tokenizer.cls_id, tokenizer.sep_id, tokenizer.mask_id)
        if length := self.settings.max_positions:  # RoBERTa's first position follows its padding id
            config = config.with_max_length(length)
        pretrained.check_length(config, self.settings.max_seq_length)
        return config

    def model(
        self, config: ModelConfig, plan: Plan, data: TrainingData, ops: Ops, device: torch.device, group: Group
    ) -> Encoder:
        """Collective. Rank 0 gets the first weights, which the trainer gives to the others."""
        _require_room(config, plan, group)
        model, origin, new = build_model(config), self.origin, []
        if origin:
            old = pretrained.find_old_tokenizer(origin.location, plan, group) if plan.new_tokenizer else None
            new = group.on_root(lambda: first_weights.from_origin(model, origin, plan, data, old, self.new_words))
        elif not self.checkpoint:
            group.on_root(lambda: first_weights.from_nothing(model, plan, data))
        group.each(model.to(device).freeze_unused)
        if origin:
            fit_new_heads(model, new, plan, data, ops, group)
        return model

    @property
    def _has_own_tokenizer(self) -> bool:
        return not self.settings.init_from or self.settings.new_tokenizer


def choose_start(settings: Settings, checkpoint: Checkpoint | None, group: Group) -> Start:
    """Collective. A second phase must not start from half of the first, so an unfinished run is refused."""
    model_config.check_flags(settings, quiet=checkpoint is not None)
    origin, objective, base = None, None, None
    if checkpoint:
        before = checkpoint.state.settings
        conventions, objective = before.conventions, before.objective if settings.init_from else None
        model_is_gone = group.on_root(lambda: settings.model not in PRESETS and _is_gone(settings.model, before.model))
        if settings.init_from or model_is_gone:
            base = parse_config(checkpoint.state.identity.model)
        asked = None if model_is_gone else settings.model
    else:
        conventions, asked = settings.conventions, settings.model
        if name := settings.init_from:
            location, objective = group.on_root(lambda: _described(find_source(name, only_finished=True)))
            base = parse_config(group.on_root(lambda: read_stock_config(location).model_dump()))
            origin = first_weights.Origin(location, base)

    def choose() -> dict[str, Any]:
        config = model_config.choose(settings, base, asked, conventions, resuming=checkpoint is not None)
        return config.model_dump(exclude_unset=True)

    config = parse_config(group.on_root(choose))
    _require_room(config, settings, group)
    if origin:
        config = _as_sentence_model(config, origin, settings, group)
    elif checkpoint:
        config = pretrained.with_sentence_files(config, str(checkpoint.path), group)
    return Start(settings, config, checkpoint, origin, objective if conventions > 1 else None)


def _described(source: Source) -> tuple[str, str | None]:
    """Its location, and its objective if a run made it. That run's checkpoints may have been cleared away."""
    if source.state:
        return source.location, source.state.settings.objective
    stored = Path(source.location).parent / "config.yaml"
    is_of_run = Path(source.location).name == "model" and stored.is_file() and stored.with_name("status.json").is_file()
    return source.location, read_config(str(stored)).get("objective") if is_of_run else None


def _as_sentence_model(
    config: ModelConfig, origin: first_weights.Origin, settings: Settings, group: Group
) -> ModelConfig:
    """Collective."""
    if not (files := pretrained.with_sentence_files(config, origin.location, group).sentence_files):
        return config
    if config.hidden_size != origin.config.hidden_size:
        log.warning("the pooling of %s is for another width, so the result is a plain encoder", settings.init_from)
        return config
    log.warning(
        "%s is a sentence-transformers model, and the result will be one too. Masked training alone does not improve "
        "its vectors, and can make them worse: follow it with `pretrain finetune --task search`",
        settings.init_from,
    )
    length = settings.max_positions or sentence_transformers.length_in(files)
    if length != sentence_transformers.length_in(files) or (length or 0) > config.max_length:
        files = sentence_transformers.with_length(files, config.max_length)
    return config.model_copy(update={"sentence_files": files})


def _keeps_its_tokenizer(settings: Settings, checkpoint: Checkpoint) -> bool:
    """Whether nothing asks for another than the checkpoint's. One that is still on the disk is read and compared."""
    before = checkpoint.state.settings
    if settings.extend_vocab:  # the checkpoint has the extended one, not that of --tokenizer
        return True
    others = set(settings_with(OnResume.TOKENIZER)) - {"tokenizer"}
    if any(getattr(settings, name) != getattr(before, name) for name in others):
        return False
    return settings.tokenizer is before.tokenizer is None or _is_gone(settings.tokenizer, before.tokenizer)


def _is_gone(name: str | None, stored: str | None) -> bool:
    """Whether `name` is what the run was given, and is not on the disk. Either may be relative to any folder."""
    if not name or not stored or Path(name).expanduser().exists():
        return False
    now, then = (
        tuple(p for p in Path(os.path.normpath(each)).expanduser().parts if p != "..") for each in (name, stored)
    )
    shorter = min(len(now), len(then))
    return now[-shorter:] == then[-shorter:]


def _require_room(config: ModelConfig, settings: Settings, group: Group) -> None:
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    on_each = 1 if on_gpu else copies_in_training(settings.zero, group.size)
    require_room(config, group, copies=on_each, more_on_root=3)  # rank 0 copies them to save them
