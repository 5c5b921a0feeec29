"""How a rank splits its share of a step."""

import math

from pretrain.config.settings import BatchSettings
from pretrain.model import Inputs, ModelConfig
from pretrain.model.memory import tokens_that_fit
from pretrain.objectives import Objective
from pretrain.parallel import Group
from pretrain.plan.phase import Phase

_MOST_EMPTY = 1024  # micro-batches that are kept, though there are no samples for them


def micro_batch_limit(phase: Phase, objective: Objective, group: Group, graphs: bool) -> int:
    """Collective. The most samples in a micro-batch. On a GPU it runs a forward pass, which may add to gradients."""
    length = phase.data.max_seq_length
    return stated_limit(phase, group.size) or max(
        1, int(_tokens(length, objective, group, graphs) / objective.expansion) // length
    )


def stated_limit(phase: Phase, ranks: int) -> int | None:
    if phase.batch.gradient_accumulation_steps:
        return math.ceil(max(phase.ramp.initial, phase.ramp.final) / ranks)
    return phase.batch.micro_batch_size


def micro_batch_count(batch: BatchSettings, samples: int, limit: int, ranks: int) -> int:
    share = math.ceil(samples / ranks)
    return min(max(batch.gradient_accumulation_steps or 1, math.ceil(share / limit)), max(share, _MOST_EMPTY))


def tokens_on_cpu(config: ModelConfig) -> int:
    return 4096 if config.hidden_size <= 256 else 2048  # more is no faster


def _tokens(length: int, objective: Objective, group: Group, graphs: bool) -> int:
    model, ops = objective.model, objective.ops
    if objective.device.type == "cpu":
        return tokens_on_cpu(model.config)

    def forward(inputs: Inputs) -> None:
        with objective.forward_context():
            objective.losses(inputs, [1.0] * len(objective.loss_names))

    encoders = [model.train(), *(other for other, _ in objective.others)]
    logit_bytes = ops.logit_rows * model.config.vocab_size * ops.bytes_a_logit
    return tokens_that_fit(forward, length, encoders, group, logit_bytes=logit_bytes, graphs=graphs)
