"""Where a run's model comes from: a preset or config.json, or the weights of another model."""

import logging

import torch

from pretrain.config.settings import Settings
from pretrain.data import TrainingData, load_data
from pretrain.data.extend import Pieces, extend_tokenizer
from pretrain.errors import UserError
from pretrain.evaluate import saved
from pretrain.model import Bert, Encoder, ModelConfig
from pretrain.model.start import guess_by_frequency, learn_from_counts, look_at_neighbours, start_as_published
from pretrain.model.stock import decoder_bias_name, heads_of, load_stock, read_stock_config
from pretrain.parallel import Group
from pretrain.run.source import find_source

log = logging.getLogger(__name__)

_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


def weights_source(name: str) -> str:
    """The folder or hub name that --init-from means. A second phase must not start from half of the first."""
    return find_source(name, only_finished=True).location


def model_config(settings: Settings, source: str | None) -> ModelConfig:
    """The model's shape, checked against the settings. A new model's vocabulary is settled by `data_for`."""
    if source is None:
        if settings.extend_vocab:
            raise UserError("--extend-vocab needs --init-from: a new model's vocabulary is made for its data already")
        config = ModelConfig.named(settings.model or "tiny")
    else:
        config = read_stock_config(source)
        asked = ModelConfig.named(settings.model) if settings.model else config
        if any(getattr(asked, name) != getattr(config, name) for name in _SHAPE):
            raise UserError(f"--model {settings.model} is not the shape of --init-from {settings.init_from}: drop one")
    saved.check_length(config, settings.max_seq_length)
    return config.with_dropout(settings.dropout)


def objective_for(config: ModelConfig, settings: Settings) -> str:
    if settings.objective != "mlm" and "objective" in settings.model_fields_set:
        saved.check_pairs(config)
    return settings.objective if saved.takes_pairs(config) else "mlm"


def data_for(
    config: ModelConfig, settings: Settings, source: str | None, group: Group, *, resuming: bool
) -> tuple[ModelConfig, TrainingData, Pieces]:
    """Collective. The data under the model's tokenizer, the model with its vocabulary settled, and its new words."""
    pieces: Pieces = {}
    if source is None:
        is_sized = "vocab_size" in config.model_fields_set
        if is_sized and not (settings.tokenizer or settings.vocab_size):
            settings = settings.model_copy(update={"vocab_size": config.vocab_size})
        data = load_data(settings, group)
        size = config.vocab_size if is_sized else data.tokenizer.vocab_size
        config = config.model_copy(update={"vocab_size": size})
        config = config.with_tokens(data.tokenizer.pad_id, data.tokenizer.cls_id, data.tokenizer.sep_id)
        saved.check_vocabulary(config, data.tokenizer)
        return config, data, pieces

    name = source  # a checkpoint has the extended tokenizer, which is no longer the one that --tokenizer names
    if not (resuming and settings.extend_vocab):
        name, tokenizer = saved.find_model_tokenizer(source, settings, group)
        saved.check_vocabulary(config, tokenizer)
        if settings.extend_vocab:
            name, pieces = extend_tokenizer(tokenizer, settings.extend_vocab, settings, group)
    data = load_data(settings.model_copy(update={"tokenizer": name}), group)
    return config.model_copy(update={"vocab_size": max(config.vocab_size, data.tokenizer.vocab_size)}), data, pieces


@torch.no_grad()
def start(model: Encoder, settings: Settings, data: TrainingData, source: str | None, pieces: Pieces) -> None:
    """Set the first weights."""
    start_as_published(model, settings.seed)
    if source is None:
        if settings.weight_init != "bert":
            _give_head_start(model, settings, data)
        return
    new = load_stock(model, source)
    table, bias = model.decoder
    for word, parts in pieces.items():
        table[word], bias[word] = table[parts].mean(0), bias[parts].mean()
    if decoder_bias_name(model) in new:
        guess_by_frequency(model, data.token_counts)
    if heads := heads_of(new):
        log.info("These start new, since %s lacks them: %s", settings.init_from, ", ".join(heads))


def _give_head_start(model: Encoder, settings: Settings, data: TrainingData) -> None:
    if not isinstance(model, Bert):  # both starts work through BERT's position table
        log.info("For ModernBERT, --weight-init %s sets only the output bias", settings.weight_init)
        guess_by_frequency(model, data.token_counts)
    elif settings.weight_init == "corpus":
        learn_from_counts(model, data, settings.max_seq_length, settings.seed)
    else:
        look_at_neighbours(model, data.token_counts)
