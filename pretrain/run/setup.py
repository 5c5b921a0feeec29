"""From a request to a job: the plan, and then the model, the objective and the trainer that it asks for."""

import logging
import os
import time

import torch

from pretrain.config.request import Request
from pretrain.config.settings import ComputeSettings
from pretrain.engines.cuda_graphs import CudaGraphEngine
from pretrain.errors import UserError
from pretrain.model import ModelConfig, Ops, choose_ops
from pretrain.model.ops.fp8 import with_fp8
from pretrain.parallel import Group
from pretrain.plan.resolve import resolve
from pretrain.plan.resume import StoredRun
from pretrain.plan.resume_checks import check_continues
from pretrain.run.budget import Budget
from pretrain.run.checkpoints.writer import read_trainer_state
from pretrain.run.first_weights import first_model
from pretrain.run.job import Job
from pretrain.run.micro_batches import micro_batch_limit
from pretrain.run.objective_setup import build_objective
from pretrain.run.trainer_setup import trainer_of
from pretrain.trainer.precision import DTYPES

log = logging.getLogger(__name__)


def build_job(request: Request, group: Group, stored: StoredRun | None = None) -> Job:
    """Collective. Writes to the cache only. With a stored run, refuses a request that would not continue it."""
    began = group.command_started or time.monotonic()
    resolved = resolve(request, stored, group)
    plan, inputs = resolved.plan(), resolved.inputs
    if stored:
        check_continues(stored, plan, request.job.resume_from)
    if plan.compute.deterministic and inputs.device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    ops = _ops(plan.compute, inputs.config, inputs.device, group)
    model = first_model(plan, inputs, ops, group, is_resumed=bool(stored))
    objective = build_objective(plan, inputs, model, ops, group, is_resumed=bool(stored))
    trainer = trainer_of(objective, plan, group)
    if stored:
        saved = read_trainer_state(stored.checkpoint, inputs.config)
        if stored.plan.compute.precision != plan.compute.precision:
            saved["loss_scaler"] = trainer.loss_scaler.state_dict()
        trainer.load_state_dict(saved)
    graphs = isinstance(trainer.engine, CudaGraphEngine)
    limits = [micro_batch_limit(phase, objective, group, graphs) for phase in plan.phases]
    trainer.discard()

    job = Job(plan, inputs, stored, request.job, group, limits, objective, trainer)
    if minutes := resolved.values["budget_minutes"]:
        job.pacer = budget = Budget(job, resolved, minutes, began)
        budget.start()
    if (warmup := job.plan.first_schedule.warmup_steps) > (steps := job.plan.max_steps):
        log.warning(
            "the warmup is longer than the run (%g steps of %d), so the rate never reaches its peak", warmup, steps
        )
    return job


def _ops(compute: ComputeSettings, config: ModelConfig, device: torch.device, group: Group) -> Ops:
    """Collective."""
    precision = compute.precision
    if precision == "fp8" and not (config.on_fast_path and compute.engine == "torch"):
        raise UserError("--precision fp8 needs a model on the fast path, and --engine torch: use bf16")
    least, instead = {"bf16": ((8, 0), "fp16"), "fp8": ((8, 9), "bf16 or fp16")}.get(precision, ((0, 0), ""))
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < least:
        raise UserError(f"the {torch.cuda.get_device_name(device)} has no {precision}: use --precision {instead}")
    if device.type == "cuda" and precision == "fp32":  # as in a run that began on a CPU
        log.info("In fp32 the GPU uses neither its tensor cores nor the fused kernels: --precision fp16 is far faster")
    ops = choose_ops(config, device, DTYPES[compute.wide_precision], group, compile=compute.compile)
    return with_fp8(ops) if precision == "fp8" else ops
