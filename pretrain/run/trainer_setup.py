"""The trainer that a plan asks for: its engine, optimizer, loss scaler and wire."""

import logging
from collections.abc import Callable
from functools import partial

from pretrain import optim
from pretrain.config.settings import OptimizerSettings
from pretrain.engines.autograd import AutogradEngine
from pretrain.engines.cuda_graphs import CudaGraphEngine
from pretrain.engines.onnx.engine import OnnxEngine
from pretrain.objectives import Objective
from pretrain.optim.lamb import ApexLamb
from pretrain.optim.optimizer import Optimizer
from pretrain.parallel import Group
from pretrain.parallel.reducer import sums_well_in
from pretrain.plan.plan import Plan
from pretrain.trainer import Trainer
from pretrain.trainer.engine import Engine
from pretrain.trainer.precision import DTYPES

log = logging.getLogger(__name__)


def optimizer_of(settings: OptimizerSettings, objective: Objective) -> Optimizer:
    model, decoder = objective.model, objective.model.decoder[0]  # its rows are words, even where it is not tied
    matrices = optim.hidden_matrices(model) - {name for name, each in model.named_parameters() if each is decoder}
    kinds: dict[str, Callable[..., Optimizer]] = {
        "adam": optim.Adam,
        "stable-adamw": optim.StableAdamW,
        "lamb": optim.Lamb,
        "apex-lamb": ApexLamb,
        "muon": partial(optim.Muon, matrices=matrices, rational=settings.rational_muon),
    }
    tables = [name for name, each in model.named_parameters() if each is model.word_table and each.requires_grad]
    return kinds[settings.optimizer](
        overrides={name: {"rate_factor": objective.word_rate} for name in tables if objective.word_rate != 1},
        betas=(settings.beta1, settings.beta2),
        epsilon=settings.epsilon,
        weight_decay=settings.weight_decay,
        bias_correction=settings.bias_correction,
        max_grad_norm=settings.max_grad_norm or None,
    )


def trainer_of(objective: Objective, plan: Plan, group: Group) -> Trainer:
    """Collective. The job gives it each phase's schedule."""
    compute = plan.compute
    engine: Engine = AutogradEngine(objective)
    if compute.engine == "onnxruntime":
        engine = OnnxEngine(objective, compute.wide_precision)
    elif objective.replayable and compute.cuda_graphs and not compute.activation_checkpointing:
        engine = CudaGraphEngine(objective)
    is_accurate = sums_well_in(DTYPES[compute.wide_precision], group.size)
    if compute.allreduce_16_bit and not is_accurate:
        message = "--allreduce-16-bit: a %s sum over %d ranks can be off by over 0.5%%; without the flag it is in fp32"
        log.warning(message, compute.wide_precision, group.size)
    narrow_wire = objective.device.type == "cuda" and is_accurate
    return Trainer(
        objective.model,
        engine,
        optimizer_of(plan.first.optimizer, objective),
        precision=compute.wide_precision,
        loss_scaler=optim.DynamicLossScaler(compute.loss_scale) if compute.precision == "fp16" else None,
        reduction="sum",
        allreduce_post_accumulation=compute.allreduce_post_accumulation,
        allreduce_16_bit=narrow_wire if compute.allreduce_16_bit is None else compute.allreduce_16_bit,
        zero=group.transport(objective.device).favours_sharding if compute.zero is None else compute.zero,
        seed=plan.first.data.seed,
        group=group,
    )
