"""Objectives on tiny models, outside a run."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from pretrain.config.data import DataSettings
from pretrain.config.model import ModelSettings
from pretrain.config.settings import ObjectiveSettings
from pretrain.engines.autograd import AutogradEngine
from pretrain.model import build_model, parse_config
from pretrain.model.init.weight_init import init_as_published
from pretrain.objectives.objective import Setup
from pretrain.objectives.rtd import ReplacedTokens
from pretrain.objectives.teacher import Distillation, Teacher
from pretrain.parallel import Group
from tests.helpers import random_batch
from tests.model.tiny_configs import tiny_config

WORDS = 150  # more than one block of the sampler, and no whole number of them
LENGTHS = [40, 7, 33, 1, 20]


def shaken(model, seed):
    """Zero biases and flat attention would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.08 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return model


def tiny_model(case, seed=0, dropout=0.0, **changes):
    model = build_model(parse_config(tiny_config(case) | {"vocab_size": WORDS} | changes).with_dropout(dropout))
    init_as_published(model, seed)
    model.freeze_unused()
    model.freeze_sentence_head()
    return shaken(model, seed)


def noisy_batch(lengths=LENGTHS, seed=0, rate=0.3, pairs=False):
    batch = random_batch(lengths, WORDS, seed, pairs=pairs, rate=rate)
    return replace(batch, noise=np.random.default_rng(seed).integers(2**62, size=batch.tokens))


def detection(model, ops, precision="fp32", generator_ops=None):
    objective = ReplacedTokens(model, ops, precision)
    settings = ObjectiveSettings(), ModelSettings(weight_init="bert"), DataSettings()
    objective.prepare(Setup(*settings, True, SimpleNamespace(sources=[], eval_sets={}), Group(), None, False))
    objective.generator_ops = generator_ops or objective.generator_ops
    shaken(objective.generator, 5), shaken(objective.head, 6)
    return objective


def distillation(model, ops, teacher, teacher_ops, precision="fp32", weight=0.7, hidden_weight=3, pairs=False):
    frozen = Teacher("", teacher.requires_grad_(False).eval(), teacher_ops, WORDS, weight, hidden_weight)
    objective = Distillation(model, ops, precision, pairs, frozen)
    if hidden_weight:
        shaken(objective.projection, 7)
    return objective


def losses_and_gradients(objective, batch, pad=False, scale=1.0):
    """The gradients are by stock name."""
    model = objective.model
    model.train().zero_grad()
    (weighted,), _ = objective.weigh([batch], Group())
    weighted = replace(weighted, batch=objective.pad(batch)) if pad else weighted
    losses = AutogradEngine(objective).backward(weighted, scale).tolist()
    named = [(name, each.grad / scale) for name, each in model.named_parameters() if each.grad is not None]
    return losses, {model.config.stock_name(name): gradient for name, gradient in named}


def stock_twin(model, class_name=None):
    """A module of `transformers` with these weights. It may lack none but tied ones."""
    import transformers

    config = transformers.AutoConfig.for_model(**model.config.stock_values())
    stock = getattr(transformers, class_name or model.config.stock_class())(config)
    weights = {model.config.stock_name(name): tensor for name, tensor in model.state_dict().items()}
    assert {name for name, _ in stock.named_parameters()} <= weights.keys() or not model.config.on_fast_path
    stock.load_state_dict(weights, strict=False)
    return stock.eval()


def largest_gap(ours, theirs):
    """Of any gradient's element, as a share of the largest element."""
    largest = max(float(each.abs().max()) for each in theirs.values())
    return max(float((ours[name] - each).abs().max()) for name, each in theirs.items()) / largest
