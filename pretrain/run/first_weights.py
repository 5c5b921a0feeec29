"""The weights of a run's first step. Only rank 0 makes them."""

import logging

import torch

from pretrain.data import Tokenizer, TrainingData
from pretrain.model import Encoder, Ops, build_model
from pretrain.model.config import SHAPE
from pretrain.model.encoder import WORD_HEAD
from pretrain.model.families.table import family_of
from pretrain.model.init.weight_init import init_as_published, init_output_bias
from pretrain.model.io import pretrained
from pretrain.model.io.huggingface import fill_encoder, heads_of, read_stock_weights
from pretrain.model.transfer import tables
from pretrain.model.transfer.new_tokenizer import calibrate_output_bias, move_to_tokenizer
from pretrain.model.transfer.resize import resized
from pretrain.objectives import objective_named
from pretrain.parallel import Group
from pretrain.plan.model_config import Origin, require_room_to_train
from pretrain.plan.plan import Plan
from pretrain.plan.resolve import RunInputs
from pretrain.run.head_fit import fit_new_heads

log = logging.getLogger(__name__)


def first_model(plan: Plan, inputs: RunInputs, ops: Ops, group: Group, is_resumed: bool) -> Encoder:
    """Collective. The trainer gives rank 0's weights to the others, or loads a checkpoint's."""
    require_room_to_train(inputs.config, plan.compute.zero, inputs.device, group)
    model, origin, new = build_model(inputs.config), inputs.origin, []
    if origin:
        is_moving = plan.model.new_tokenizer
        old = pretrained.find_old_tokenizer(origin.saved.location, plan.first.data, group) if is_moving else None
        new = group.on_root(lambda: _from_origin(model, origin, plan, inputs, old))
    elif not is_resumed:
        group.on_root(lambda: _from_nothing(model, plan, inputs.data))
    group.each(model.to(inputs.device).freeze_unused)
    if origin:
        fit_new_heads(model, new, plan, inputs.data, ops, group)
    model.activation_checkpointing = plan.compute.activation_checkpointing
    if not any(phase.data.sentence_pairs for phase in plan.phases):
        model.freeze_sentence_head()
    return model


@torch.no_grad()
def _from_nothing(model: Encoder, plan: Plan, data: TrainingData) -> None:
    init_as_published(model, plan.first.data.seed)
    if plan.model.weight_init == "bert":
        return
    head_start = family_of(model.config).head_starts.get(plan.model.weight_init)
    if head_start:
        head_start(model, data, plan.first.data.max_seq_length, plan.first.data.seed)
    else:
        log.info("For %s, --weight-init %s sets only the output bias", model.config.title, plan.model.weight_init)
        init_output_bias(model, data.token_counts)


@torch.no_grad()
def _from_origin(
    model: Encoder, origin: Origin, plan: Plan, inputs: RunInputs, old_tokenizer: Tokenizer | None
) -> list[str]:
    """Returns the names of the weights that start new."""
    config, stock = model.config, read_stock_weights(origin.config, origin.saved.location)
    tensors, data, new_words = stock.tensors, inputs.data, inputs.new_words
    init_as_published(model, plan.first.data.seed)
    if plan.model.resize:
        if all(getattr(config, name) == getattr(origin.config, name) for name in SHAPE):
            log.warning(
                "--resize has no effect: --model %s has the shape of %s", plan.model.model, plan.model.init_from
            )
        tensors = resized(tensors, origin.config, model, plan.first.data.seed)
    tensors = tables.with_positions(tensors, origin.config, model)
    if old_tokenizer:
        if data.tokenizer.lowers_case and not old_tokenizer.lowers_case:
            log.warning(
                "%s tells capitals from small letters, and the tokenizer that it is given does not",
                plan.model.init_from,
            )
        tensors = move_to_tokenizer(
            tensors, config, old_tokenizer, data, plan.first.data.max_seq_length, plan.first.data.seed
        )
    elif new_words:
        tensors = tables.with_words(tensors, config, new_words)
    new = fill_encoder(model, tensors, origin.saved.location)

    trained = objective_named(plan.first.data.objective).heads
    if WORD_HEAD not in trained:
        new = [name for name in new if trained and heads_of(model, [name]) != [WORD_HEAD]]
    if dropped := [each for each in stock.dropped if each not in trained]:
        log.info(
            "These are dropped from %s, since pretraining has no use for them: %s",
            *(plan.model.init_from, ", ".join(dropped)),
        )
    if heads := heads_of(model, new):
        log.info("These start new, since %s lacks them: %s", plan.model.init_from, ", ".join(heads))
    if WORD_HEAD in heads and any(model.decoder[1] is each for name, each in model.named_parameters() if name in new):
        init_output_bias(model, data.token_counts)
    elif old_tokenizer and WORD_HEAD not in heads:
        calibrate_output_bias(model, data, plan.first.data.max_seq_length)
    return new
