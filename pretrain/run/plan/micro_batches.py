"""How a rank splits its share of a step."""

import math

import torch

from pretrain.config.settings import Settings
from pretrain.objectives import Objective
from pretrain.parallel import Group

_MOST_EMPTY = 1024  # micro-batches that are kept, though there are no samples for them


def micro_batch_limit(settings: Settings, objective: Objective, group: Group) -> int:
    """Collective. The most samples in a micro-batch, unless --gradient-accumulation-steps decides."""
    tokens = min(group.gather(_tokens_that_fit(settings, objective, group)))
    return settings.micro_batch_size or max(1, tokens // settings.max_seq_length)


def micro_batch_count(settings: Settings, samples: int, limit: int, group: Group) -> int:
    share = math.ceil(samples / group.size)
    return min(settings.gradient_accumulation_steps or math.ceil(share / limit), max(share, _MOST_EMPTY))


def _tokens_that_fit(settings: Settings, objective: Objective, group: Group) -> int:
    config, device = objective.model.config, objective.device
    if device.type == "cpu":
        return 4096 if config.hidden_size <= 256 else 2048  # more is no faster
    # A cautious guess at bytes: 20 a parameter, and 48 for each token, layer and channel in 16 bits.
    layers, width = config.num_hidden_layers, config.hidden_size
    parameters = width * (config.vocab_size + layers * (4 * width + 2 * config.intermediate_size))
    room = 0.7 * torch.cuda.get_device_properties(device).total_memory / group.ranks_on_gpu - 20 * parameters - 2**30
    channels = layers * width
    for other, _ in objective.others:  # a frozen one has only its weights, and one layer's activations at a time
        is_trained = other.word_table.requires_grad
        room -= (20 if is_trained else 4) * sum(each.numel() for each in other.parameters())
        channels += other.config.hidden_size * (other.config.num_hidden_layers if is_trained else 1)
    return min(65536, int(room / (channels * (96 if settings.precision == "fp32" else 48))))
