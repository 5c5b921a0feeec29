"""The weights of a run's first step. Only rank 0 makes them."""

import logging
from dataclasses import dataclass

import torch

from pretrain.config.settings import Plan
from pretrain.data import Tokenizer, TrainingData
from pretrain.data.tokenize.extend import Pieces
from pretrain.model import Encoder, ModelConfig
from pretrain.model.config import SHAPE
from pretrain.model.encoder import WORD_HEAD
from pretrain.model.families.table import family_of
from pretrain.model.init.weight_init import init_as_published, init_output_bias
from pretrain.model.io.huggingface import fill_encoder, heads_of, read_stock_weights
from pretrain.model.transfer import tables
from pretrain.model.transfer.new_tokenizer import calibrate_output_bias, move_to_tokenizer
from pretrain.model.transfer.resize import resized
from pretrain.objectives import objective_named

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    location: str  # a transformers folder or a hub name
    config: ModelConfig


@torch.no_grad()
def from_nothing(model: Encoder, plan: Plan, data: TrainingData) -> None:
    init_as_published(model, plan.seed)
    if plan.weight_init == "bert":
        return
    head_start = family_of(model.config).head_starts.get(plan.weight_init)
    if head_start:
        head_start(model, data, plan.max_seq_length, plan.seed)
    else:
        log.info("For %s, --weight-init %s sets only the output bias", model.config.title, plan.weight_init)
        init_output_bias(model, data.token_counts)


@torch.no_grad()
def from_origin(
    model: Encoder, origin: Origin, plan: Plan, data: TrainingData, old_tokenizer: Tokenizer | None, new_words: Pieces
) -> list[str]:
    """Returns the names of the weights that start new."""
    config, stock = model.config, read_stock_weights(origin.config, origin.location)
    tensors = stock.tensors
    init_as_published(model, plan.seed)
    if plan.resize:
        if all(getattr(config, name) == getattr(origin.config, name) for name in SHAPE):
            log.warning("--resize has no effect: --model %s has the shape of %s", plan.model, plan.init_from)
        tensors = resized(tensors, origin.config, model, plan.seed)
    tensors = tables.with_positions(tensors, origin.config, model)
    if old_tokenizer:
        if data.tokenizer.lowers_case and not old_tokenizer.lowers_case:
            log.warning(
                "%s tells capitals from small letters, and the new tokenizer does not: train that with --cased",
                plan.init_from,
            )
        tensors = move_to_tokenizer(tensors, config, old_tokenizer, data, plan.max_seq_length, plan.seed)
    elif new_words:
        tensors = tables.with_words(tensors, config, new_words)
    new = fill_encoder(model, tensors, origin.location)

    trained = objective_named(plan.objective).heads
    if WORD_HEAD not in trained:
        new = [name for name in new if heads_of(model, [name]) != [WORD_HEAD]]
    if dropped := [each for each in stock.dropped if each not in trained]:
        log.info(
            "These are dropped from %s, since pretraining has no use for them: %s",
            *(plan.init_from, ", ".join(dropped)),
        )
    if heads := heads_of(model, new):
        log.info("These start new, since %s lacks them: %s", plan.init_from, ", ".join(heads))
    if WORD_HEAD in heads and any(model.decoder[1] is each for name, each in model.named_parameters() if name in new):
        init_output_bias(model, data.token_counts)
    elif old_tokenizer and WORD_HEAD not in heads:
        calibrate_output_bias(model, data, plan.max_seq_length)
    return new
