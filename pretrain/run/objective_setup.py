"""The objective that a plan asks for, with its teacher and the modules that it trains beside the model."""

import logging
from dataclasses import replace
from functools import partial

from pretrain.model import Encoder, Ops
from pretrain.objectives import Objective, objective_named
from pretrain.objectives.objective import Setup
from pretrain.objectives.sampled_softmax import Candidates, SampledMaskedLM
from pretrain.objectives.teacher import Distillation
from pretrain.parallel import Group
from pretrain.plan.choices.learning import why_no_sample
from pretrain.plan.plan import Plan
from pretrain.plan.resolve import RunInputs
from pretrain.plan.teacher import SavedCrossEncoder, SavedTeacher
from pretrain.run.head_fit import fit_new_modules

log = logging.getLogger(__name__)


def build_objective(
    plan: Plan, inputs: RunInputs, model: Encoder, ops: Ops, group: Group, is_resumed: bool
) -> Objective:
    """Collective."""
    kind, data = objective_named(plan.first.data.objective), inputs.data
    arguments = model, ops, plan.compute.wide_precision, plan.first.data.sentence_pairs
    objective: Objective
    if _samples_its_softmax(plan, inputs):
        candidates = Candidates(data.token_counts, model.config.vocab_size, plan.compute.sampled_softmax)
        objective = SampledMaskedLM(*arguments, candidates)
    elif isinstance(inputs.teacher, SavedTeacher):
        objective = Distillation(*arguments, inputs.teacher.on_device(plan.objective, plan.compute, inputs.device))
    else:
        objective = kind(*arguments)
    origin = inputs.origin.saved.location if inputs.origin else None
    samples = sum(phase.ramp.samples(phase.steps) for phase in plan.phases)
    judge = partial(inputs.teacher.logits, inputs.device) if isinstance(inputs.teacher, SavedCrossEncoder) else None
    setup = Setup(plan.objective, plan.model, plan.first.data, plan.compute.compile, data, group, origin, is_resumed)
    sources = {each.fingerprint: each for blend in inputs.blends[::-1] for each in blend.sources}
    setup = replace(setup, sources=list(sources.values()), samples=samples, judge=judge)
    if (new := objective.prepare(setup)) and origin:
        fit_new_modules(objective, new, plan, data, group)
    return objective


def _samples_its_softmax(plan: Plan, inputs: RunInputs) -> bool:
    """Recipes ask for a sampled softmax, so a run that cannot use one goes on without."""
    if not plan.compute.sampled_softmax:
        return False
    if reason := why_no_sample(plan.first.values, inputs.config, inputs.device):
        log.info("The softmax is over all words: --sampled-softmax has no effect %s", reason)
    return not reason
