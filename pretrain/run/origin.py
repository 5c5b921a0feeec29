"""Where a run's model comes from: a preset or config.json, or the weights of another model."""

import logging
from pathlib import Path

from pretrain.config.settings import Settings
from pretrain.data import Tokenizer
from pretrain.errors import UserError
from pretrain.model import ModelConfig
from pretrain.model.stock import read_stock_config
from pretrain.run import history
from pretrain.run.checkpoint import RECORD, Checkpoint
from pretrain.run.folder import RunFolder

log = logging.getLogger(__name__)

_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


def weights_source(name: str) -> str:
    """The folder or hub name that --init-from means."""
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists() or name.startswith(("/", ".", "~")):
            raise UserError(f"--init-from {name} is not a folder")
        return name
    if (path / RECORD).exists():
        return str(Checkpoint.open(path, verify=True).path)
    folder = RunFolder(path)
    if (status := folder.read_status()) is None:
        return str(path)
    if status["state"] != "finished":
        steps = history.steps_in(folder)
        other = f", or name a checkpoint, such as {history.path_of(folder, steps[-1])}" if steps else ""
        raise UserError(f"--init-from {name}: that run has not finished ({status['state']}): finish it{other}")
    return str(folder.model)


def model_config(settings: Settings, source: str | None) -> ModelConfig:
    """The model's shape, checked against the settings. A new model's vocabulary is settled by `fit_to`."""
    if source is None:
        config = ModelConfig.named(settings.model or "tiny")
    else:
        config = read_stock_config(source)
        asked = ModelConfig.named(settings.model) if settings.model else config
        if any(getattr(asked, name) != getattr(config, name) for name in _SHAPE):
            raise UserError(f"--model {settings.model} is not the shape of --init-from {settings.init_from}: drop one")
    if settings.max_seq_length > config.max_length:
        raise UserError(
            f"--max-seq-length {settings.max_seq_length} is beyond the model's {config.max_length} positions"
        )
    return config.with_dropout(settings.dropout)


def objective_for(config: ModelConfig, settings: Settings) -> str:
    if config.has_sentence_head and config.type_vocab_size > 1:
        return settings.objective
    if settings.objective != "mlm" and "objective" in settings.model_fields_set:
        raise UserError(f"this {config.model_type} model cannot take sentence pairs: use --objective mlm")
    return "mlm"


def fit_to(config: ModelConfig, tokenizer: Tokenizer, *, is_new: bool) -> ModelConfig:
    if "vocab_size" in config.model_fields_set and tokenizer.vocab_size > config.vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, but the model's vocab_size is {config.vocab_size}"
        )
    if not is_new:
        return config
    size = config.vocab_size if "vocab_size" in config.model_fields_set else tokenizer.vocab_size
    return config.model_copy(update={"vocab_size": size, "pad_token_id": tokenizer.pad_id})
