"""From settings to a job: the device, the model, the data, the plan and the trainer."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from pretrain.config.data import PAIRS
from pretrain.config.settings import Plan, Settings
from pretrain.data import TrainingData
from pretrain.data.arrays import digest
from pretrain.engines.cuda_graphs import CudaGraphEngine
from pretrain.errors import UserError
from pretrain.model import ModelConfig, Ops, choose_ops
from pretrain.model.encoder import WORD_HEAD
from pretrain.model.io.pretrained import check_length
from pretrain.model.ops.fp8 import with_fp8
from pretrain.objectives import objective_named
from pretrain.objectives.objective import Setup
from pretrain.objectives.teacher import Teacher
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device
from pretrain.plan.phase_data import Blend, load_phases
from pretrain.plan.resolve import first_lengths, make_plan
from pretrain.plan.timeline import Timeline
from pretrain.plan.warnings import warn_of_idle_settings
from pretrain.run.budget import Budget
from pretrain.run.checkpoints import resume
from pretrain.run.checkpoints.checkpoint import Checkpoint
from pretrain.run.job import Job
from pretrain.run.micro_batches import micro_batch_limit
from pretrain.run.model_setup import choose_start
from pretrain.run.objective_setup import TeacherSource, build_objective, objective_of
from pretrain.run.state import CorpusSize, Identity, RunState
from pretrain.run.trainer_setup import trainer_of
from pretrain.store.locate import find_source
from pretrain.tasks.read.minimal_pairs import MinimalPairs, read_minimal_pairs
from pretrain.trainer.precision import DTYPES


def build_job(given: Settings, group: Group, checkpoint: Checkpoint | None = None) -> Job:
    """Collective. Writes to the cache only. With a checkpoint, refuses settings that would not continue it."""
    began, earlier = group.command_started or time.monotonic(), checkpoint.state if checkpoint else None
    settings = resume.carried_over(given, earlier)
    phases = [settings.in_phase(index) for index in range(len(settings.phases) or 1)]
    objective_named(phases[0].objective)  # a mistyped name does not wait for the model
    device, pairs = _device(settings, group), group.build(lambda: _minimal_pairs(settings))
    start = choose_start(phases[0], checkpoint, group)
    objectives = [start.objective(each) for each in phases]
    objective_type = objective_of(objectives, settings)
    if pairs and WORD_HEAD not in objective_type.heads:
        raise UserError(f"--eval-pairs needs a model that predicts words, and --objective {objectives[0]} trains none")
    _check_later_phases(phases, start.config)
    if earlier:
        resume.check_settings(earlier.settings, phases[0], objectives[0])

    started = time.perf_counter()
    tokenizer = start.tokenizer_settings(phases[0], group)
    if source := TeacherSource(settings.teacher, phases, group) if settings.teacher else None:
        tokenizer = source.lend_tokenizer(tokenizer, phases[0])
    data, blends = load_phases(phases, objectives, tokenizer, group)
    config, data_seconds = start.final_config(data.tokenizer), time.perf_counter() - started
    plan_for = partial(make_plan, settings, objectives, config, [each.samples_per_epoch for each in blends], earlier)
    timeline = Timeline(plan := plan_for())
    teacher = source.open(plan, data.tokenizer, device) if source else None
    state = _state(timeline, config, data, blends, teacher, group, earlier)
    state.rollback = resume.rollback_of(given) or state.rollback
    data = replace(data, seed=plan.seed if state.order_seed is None else state.order_seed)

    ops = _ops(plan, config, device, group)
    model = start.model(config, plan.first_phase(), data, ops, device, group)
    model.activation_checkpointing = plan.activation_checkpointing
    if not any(each.endswith(PAIRS) for each in objectives):
        model.freeze_sentence_head()
    setup = Setup(plan.first_phase(), data, group, start.origin.location if start.origin else None, bool(checkpoint))
    objective = build_objective(objective_type, model, ops, teacher, setup)
    trainer = trainer_of(objective, plan, group)
    if checkpoint:
        saved = checkpoint.trainer_state(config)
        if checkpoint.state.settings.precision != plan.precision:
            saved["loss_scaler"] = trainer.loss_scaler.state_dict()
        trainer.load_state_dict(saved)
    graphs = isinstance(trainer.engine, CudaGraphEngine)
    limits = [micro_batch_limit(each.settings, objective, group, graphs) for each in timeline.phases]
    trainer.discard()
    job = Job(timeline, state, group, data, blends, limits, objective, trainer, data_seconds, pairs)
    if settings.budget_minutes:
        job.pacer = budget = Budget(job, settings.budget_minutes, began)
        budget.start(plan_for)
    warn_of_idle_settings(job.timeline, earlier)
    return job


def _check_later_phases(phases: Sequence[Settings], config: ModelConfig) -> None:
    for number, phase in enumerate(phases[1:], 2):
        try:
            check_length(config, phase.max_seq_length, "; --max-positions gives it more")
            rotated = config.with_rope_theta(phase.global_rope_theta, phase.local_rope_theta)
        except UserError as error:
            raise UserError(f"phase {number}: {error}") from None
        if phase.engine == "onnxruntime" and rotated.model_dump() != config.model_dump():
            raise UserError(f"phase {number}: --engine onnxruntime cannot change the rotary bases of its graph")


def _minimal_pairs(settings: Settings) -> MinimalPairs | None:
    return (
        read_minimal_pairs(settings.eval_pairs, settings.encoding, settings.eval_samples)
        if settings.eval_pairs
        else None
    )


def _device(settings: Settings, group: Group) -> torch.device:
    is_demo = not settings.in_phase(0).data
    device = take_device(settings.device, group, share=settings.share_gpus, cpu_if_too_few=is_demo)
    if settings.deterministic and device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    return device


def _ops(plan: Plan, config: ModelConfig, device: torch.device, group: Group) -> Ops:
    """Collective."""
    if plan.precision == "fp8" and not (config.on_fast_path and plan.engine == "torch"):
        raise UserError("--precision fp8 needs a model on the fast path, and --engine torch: use bf16")
    least, instead = {"bf16": ((8, 0), "fp16"), "fp8": ((8, 9), "bf16 or fp16")}.get(plan.precision, ((0, 0), ""))
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < least:
        raise UserError(f"the {torch.cuda.get_device_name(device)} has no {plan.precision}: use --precision {instead}")
    ops = choose_ops(config, device, DTYPES[plan.wide_precision], group, compile=plan.compile)
    return with_fp8(ops) if plan.precision == "fp8" else ops


def _state(
    timeline: Timeline,
    config: ModelConfig,
    data: TrainingData,
    blends: Sequence[Blend],
    teacher: Teacher | None,
    group: Group,
    earlier: RunState | None,
) -> RunState:
    plan, own_sets = timeline.plan, list(data.eval_sets.values())[: len(timeline.plan.eval_data) or 1]
    identity = Identity(
        tokenizer=data.tokenizer.fingerprint,
        data=data.fingerprint,
        eval_data=[each.fingerprints for each in own_sets],
        phases=[each.fingerprint for each in blends],
        model=config.model_dump(),
        teacher=teacher.fingerprint if teacher else None,
    )
    corpus = CorpusSize(tokens=data.tokens, documents=data.documents, samples=data.samples_per_epoch)
    now = {"settings": plan, "identity": identity, "corpus": corpus, "ranks": group.size}
    if earlier is None:
        new = {"healthy_step": 0, "total_tokens": 0, "order_seed": group.on_root(lambda: _order_seed(plan))}
        return RunState.model_validate(now | new | first_lengths(timeline))
    resume.check_contents(earlier, timeline, identity)
    if len(plan.phases) != len(earlier.settings.phases):
        now["first_total"] = plan.max_steps
    if earlier.total_tokens is None:  # the first release did not count them, and its samples were as good as full
        now["total_tokens"] = earlier.step * plan.global_batch_size * plan.max_seq_length
    return earlier.model_copy(update=now)


def _order_seed(plan: Plan) -> int | None:
    """A run that starts from one of ours gets an order of its own, or with the same seed it would replay that one's."""
    if plan.conventions < 2 or not plan.init_from or not Path(plan.init_from).is_dir():
        return None
    card = Path(plan.init_from, "README.md")
    if parent := find_source(plan.init_from).state:
        lineage: object = [parent.settings.seed, parent.order_seed, parent.step]
    elif card.is_file() and b"Exported by pretrain" in card.read_bytes():
        lineage = digest(card.read_text(errors="replace"))
    else:
        return None
    return int(digest([plan.seed, lineage]), 16) % 2**63
