"""From a request to a plan.

A setting comes from the first of these that has it: a phase's own value, a flag, the --config file, the stored run
that is resumed, a new run's choice (plan/choices/), and its default in config/settings.py. What is still None then
follows from the model, in `resolve`. Two things are settled before: in a shipped recipe a flag also replaces the
phases' own values (config/request.py), and a branch's flags become a phase or a decay (plan/branch.py).
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch

from pretrain.config.duration import Duration
from pretrain.config.phases import Values, overridden, phases_of, updated, without
from pretrain.config.request import Request
from pretrain.config.resume_rules import OnResume
from pretrain.config.settings import RAMP, SCHEDULE, Settings, settings_with
from pretrain.data import TrainingData
from pretrain.data.clean.report import added
from pretrain.data.read.find_files import are_prepared
from pretrain.data.sampling.hdf5_shards import ShardSamples
from pretrain.data.sampling.samples import TextSamples
from pretrain.data.tokenize.extend import Pieces, extend_tokenizer
from pretrain.data.tokenize.loading import holds_our_tokenizer
from pretrain.data.tokenize.parity import check_with_model
from pretrain.errors import UserError
from pretrain.model import ModelConfig
from pretrain.model.families.table import named_values
from pretrain.model.io import pretrained
from pretrain.objectives import objective_named
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device
from pretrain.plan import model_config, resume_checks
from pretrain.plan.batch_ramp import BatchRamp
from pretrain.plan.checks import check_phases, refuse_idle_flags
from pretrain.plan.choices import amount, embedder, learning, task, vocabulary
from pretrain.plan.choices.amount import Hardware
from pretrain.plan.choices.open_settings import OpenSettings
from pretrain.plan.model_config import Origin
from pretrain.plan.phase_data import Blend, load_phases
from pretrain.plan.plan import CorpusSize, History, Identity, Plan
from pretrain.plan.resume import StoredRun, differences
from pretrain.plan.teacher import SavedCrossEncoder, SavedTeacher
from pretrain.store.digests import digest, file_digest
from pretrain.store.lineage import lineage_from
from pretrain.tasks.read.minimal_pairs import MinimalPairs, read_minimal_pairs

_MOST_STEPS = 10**10
_STEPS_BEFORE_REHEARSAL = 400  # of a run whose time budget has yet to choose them


@dataclass(frozen=True)
class RunInputs:
    """What a plan's names stand for, opened once. The job trains with these."""

    device: torch.device
    config: ModelConfig
    own_dropout: dict[str, float]  # what a saved model has in place of the run's rates
    origin: Origin | None
    new_words: Pieces  # of --extend-vocab
    teacher: SavedTeacher | SavedCrossEncoder | None
    data: TrainingData  # the first phase's, with the evaluation sets
    blends: Sequence[Blend]  # what each phase draws from
    minimal_pairs: MinimalPairs | None
    data_seconds: float
    reasons: dict[str, str]  # for what a new run has chosen


@dataclass(frozen=True)
class Resolved:
    """A run with everything but its lengths settled. A time budget asks for several plans."""

    values: Values
    inputs: RunInputs
    identity: Identity
    decided: dict[str, Any]  # the part of `History` that does not depend on the lengths
    stored: Plan | None

    def plan(self, budget_steps: int | None = None) -> Plan:
        """`budget_steps` scales all of a new run to so many steps, its warmups and ramps too."""
        settings, remembered = _in_steps(self.values, self.inputs.blends, self.stored, budget_steps)
        data = self.inputs.data
        sources = (source for blend in self.inputs.blends for source in blend.sources)
        cleaned = {
            each.fingerprint: each.corpus.manifest["cleaned"] for each in sources if isinstance(each, TextSamples)
        }
        corpus = CorpusSize(
            tokens=data.tokens,
            documents=data.documents,
            samples=data.samples_per_epoch,
            cleaned=added(cleaned.values()),
        )
        return Plan.of(settings, self.identity, corpus, History(**self.decided, **remembered))

    def with_lengths(self, plan: Plan, lengths: Sequence[int], step: int) -> Plan:
        """A budget's correction at `step`. It is resolved as a resume of `plan` that asks for these lengths."""
        phases = [own | {"max_steps": steps} for own, steps in zip(plan.settings["phases"], lengths, strict=False)]
        earlier = [*plan.settings["earlier_lengths"], f"{step}:{','.join(str(each.steps) for each in plan.phases)}"]
        asked = {"earlier_lengths": earlier} | ({"phases": phases} if phases else {"max_steps": lengths[0]})
        return replace(self, values=updated(plan.settings, asked), stored=plan).plan()


def resolve(request: Request, stored: StoredRun | None, group: Group, gpus: int = 0) -> Resolved:
    """Collective. Writes to the cache only. The cheap checks come first, so that a mistake costs no tokenizing.

    With `gpus`, the plan is for that many GPUs elsewhere, and not for this job's devices.
    """
    if not stored:
        request.require_flags()
    given = stored.changes(request) if stored else request.values()
    base = stored.settings if stored else defaults()
    values = updated(base, _implied(given, base) | given)
    values = _filled(values, model=None if values["init_from"] else "tiny")
    first = phases_of(values)[0]
    objective_named(first.objective)
    device = (
        torch.device("cuda")
        if gpus
        else take_device(first.device, group, share=first.share_gpus, cpu_if_too_few=not first.data)
    )
    hardware = Hardware(device, gpus or group.size)
    minimal_pairs = group.build(lambda: _minimal_pairs(first))

    origin = model_config.find_origin(first.init_from, group) if first.init_from and not stored else None
    if stored:
        resume_checks.check_first_phase(stored, first)
        config = model_config.resumed_config(first, stored, group)
    else:
        config = model_config.new_config(first, origin, group)
    in_model = group.on_root(lambda: list(named_values(str(first.model)))) if first.model and not stored else []
    chosen = OpenSettings.of(values, request, in_model)
    if not stored:
        if "objective" not in given:
            task.choose_objective(chosen, config, origin, group)
        _choose_before_reading(chosen, config, origin, hardware, group)
    if origin and "cased" not in given and _trains_anew_for_cased(first, origin, group):
        chosen.values |= {"cased": True}
    phases = phases_of(chosen.values)
    if phases[0].new_tokenizer != first.new_tokenizer:
        config = model_config.new_config(phases[0], origin, group)
    first = phases[0]
    check_phases(phases, config)
    if not gpus:
        model_config.require_room_to_train(config, first.zero, device, group)
    if not stored or stored.is_parent:
        refuse_idle_flags(request, phases, config)
    if not stored:
        config = model_config.for_objective(config, first, group)
    judge = SavedCrossEncoder(first.teacher, first, group) if first.teacher and first.embeds else None
    if teacher := SavedTeacher(first.teacher, phases, group) if first.teacher and not judge else None:
        teacher.check_flags("teacher_weight" in request.handwritten, first.teacher_hidden_weight)

    started = time.perf_counter()
    tokenizer, new_words = _tokenizer(phases[0], config, stored, origin, teacher, group)
    data, blends, readers = load_phases(phases, tokenizer, request, stored, group)
    config, data_seconds = model_config.with_vocabulary(config, data.tokenizer, first), time.perf_counter() - started
    if teacher:
        teacher.check_words(data.tokenizer)

    if not stored:
        group.on_root(lambda: check_with_model(data.tokenizer, config.model_type))
        _choose_for_the_text(chosen, config, origin, blends, hardware, group)
        chosen.values = _filled(
            chosen.values,
            learning_rate=learning.usual_learning_rate(chosen.values, config.hidden_size),
            teacher_hidden_weight=teacher and (0.0 if teacher.predicts_words else 10.0),
            generator_width=_generator_width(config.hidden_size) if first.objective == "rtd" else None,
        )
    values, own_dropout = chosen.values, model_config.own_dropout(config, stored, group)
    config = config.with_dropout(values["dropout"])
    opened = [each.sources for each in blends] + [each.sources for each in data.eval_sets.values()]
    identity = Identity(
        model=config.model_dump(),
        tokenizer=data.tokenizer.fingerprint,
        teacher=either.fingerprint if (either := teacher or judge) else None,
        data=data.fingerprint,
        eval_data=[each.fingerprints for each in data.eval_sets.values()][: len(first.eval_data) or 1],
        phases=[each.fingerprint for each in blends],
        corpora=sorted({source.fingerprint for sources in opened for source in sources}),
        readers=readers,
    )
    if stored:
        decided = stored.plan.history.model_dump(include={"order_seed", "recipe", "lineage"})
        decided |= {"branch": stored.branch, "rollback": stored.last_rollback(request)}
    else:
        recipe = (request.file.name, request.file.values) if request.file.is_recipe else None
        order_seed = group.on_root(lambda: _order_seed(first, origin))
        decided = {"order_seed": order_seed, "recipe": recipe, "branch": None, "rollback": None}
        decided["lineage"] = group.on_root(lambda: lineage_from(origin.saved)) if origin else ()
    data = replace(data, seed=decided["order_seed"])
    inputs = RunInputs(
        device,
        config,
        own_dropout,
        origin,
        new_words,
        teacher or judge,
        data,
        blends,
        minimal_pairs,
        data_seconds,
        chosen.reasons,
    )
    return Resolved(values, inputs, identity, decided, stored.plan if stored else None)


def defaults() -> Values:
    return Settings.model_construct().model_dump(mode="json")


def _implied(given: Values, base: Values) -> Values:
    """The two defaults that follow from another flag."""
    changed = {name: value for name, value in given.items() if value != base.get(name)}
    implied = {"precision": "fp32"} if changed.get("engine") == "onnxruntime" else {}
    return implied | ({"document_break": "file"} if changed.get("keep_whitespace") else {})  # blank lines are kept too


def _filled(values: Values, **defaults: Any) -> Values:
    return values | {name: default for name, default in defaults.items() if values[name] is None}


# The choices of a new run


def _choose_before_reading(
    settings: OpenSettings, config: ModelConfig, origin: Origin | None, hardware: Hardware, group: Group
) -> None:
    """Collective."""
    task.choose_masks(settings)
    embedder.choose_length(settings, config, group)
    if origin:
        budget = amount.tokens_in_budget(settings.values["budget_minutes"], config, hardware, group)
        vocabulary.choose_vocabulary(settings, config, origin, budget, group)


def _choose_for_the_text(
    settings: OpenSettings,
    config: ModelConfig,
    origin: Origin | None,
    blends: Sequence[Blend],
    hardware: Hardware,
    group: Group,
) -> None:
    """Collective."""
    budget = amount.tokens_in_budget(settings.values["budget_minutes"], config, hardware, group)
    embedder.choose_training(settings, blends, budget, hardware.ranks)
    steps = amount.choose_amount(settings, config, blends, budget, hardware.ranks)
    learning.choose_start(settings)
    learning.choose_optimizer(settings, config, origin, hardware.device)
    learning.choose_rate(settings, config.hidden_size, steps)
    learning.choose_softmax(settings, config, hardware.device)
    learning.choose_precision(settings, config, hardware.device, group)
    if all(isinstance(source, ShardSamples) for blend in blends for source in blend.sources):
        task.leave_masks_to_shards(settings)


# The tokenizer


def _tokenizer(
    settings: Settings,
    config: ModelConfig,
    stored: StoredRun | None,
    origin: Origin | None,
    teacher: SavedTeacher | None,
    group: Group,
) -> tuple[Values, Pieces]:
    """The settings with which the data finds its tokenizer, from the first case that applies, and any added words."""
    # A resumed run has its own. If flags ask for another, that is found as below, and must prove to be the same.
    if stored:
        is_asked_for = differences(stored.plan.first.values, settings.model_dump(), OnResume.TOKENIZER)
        if settings.extend_vocab or not is_asked_for:
            return {"tokenizer": str(stored.checkpoint.path), "vocab_size": None, "tokenizer_type": None}, {}
    # A trained model keeps its own, to which --extend-vocab adds words.
    if settings.init_from and not settings.new_tokenizer:
        location = origin.saved.location if origin else str(stored and stored.checkpoint.path)
        name, tokenizer = pretrained.open_tokenizer(config, location, settings, group)
        if not settings.extend_vocab:
            return {"tokenizer": name}, {}
        name, new_words = extend_tokenizer(tokenizer, settings.extend_vocab, settings, group)
        return {"tokenizer": name}, new_words
    if settings.tokenizer:
        return {"tokenizer": settings.tokenizer}, {}
    # Prepared data brings its own.
    if any(are_prepared(settings, group)):
        return {}, {}
    # A student takes its teacher's, unless flags describe one to train.
    if teacher and not (settings.vocab_size or settings.tokenizer_type):
        return {"tokenizer": teacher.location}, {}
    # One is trained on the first phase's text. With no size from a flag or a config.json, the text decides it.
    in_config = config.vocab_size if "vocab_size" in config.model_fields_set else None
    return {"vocab_size": settings.vocab_size or in_config}, {}


def _trains_anew_for_cased(settings: Settings, origin: Origin, group: Group) -> bool:
    """Whether a model that tells capitals from small letters moves to a tokenizer that is trained on the data."""
    if not settings.new_tokenizer or settings.tokenizer or any(are_prepared(settings, group)):
        return False
    return not pretrained.find_old_tokenizer(origin.saved.location, settings, group).lowers_case


# The lengths of the phases, and of their warmups and batch ramps


def _in_steps(
    values: Values, blends: Sequence[Blend], stored: Plan | None, budget_steps: int | None
) -> tuple[Values, Values]:
    """The settings with every duration in steps, and the lengths that `History` remembers."""
    phases, stated = phases_of(values), values["phases"] or [{}]
    asked = [_phase_length(phase, blend.samples_per_epoch) for phase, blend in zip(phases, blends, strict=True)]
    lengths, first_lengths = _run_lengths(values, phases, asked, stored, budget_steps)
    first_span = sum(lengths[: next((n for n, own in enumerate(stated) if n and own.keys() & SCHEDULE), None)])
    warmup_basis = stored.history.warmup_basis if stored else first_span
    factor = sum(first_lengths) / sum(asked)  # what a phase states in steps or tokens is scaled with it

    settled: list[Values] = []
    for index, (phase, own) in enumerate(zip(phases, stated, strict=True)):
        stored_ramp = stored.phases[index].ramp.steps if stored and index < len(stored.phases) else None
        ramp = _ramp(phase, factor if own.keys() & RAMP else 1, stored_ramp or lengths[index])
        if any(name.startswith("warmup_") for name in own):
            warmup = _warmup(phase, ramp, first_lengths[index], factor)
        else:  # the run's warmup is its first phase's
            warmup = 0.0 if index else _warmup(phase, ramp, warmup_basis, 1)
        of_ramp = {"initial_batch_size": ramp.initial, "batch_ramp_steps": ramp.steps} if ramp.steps else {}
        own = overridden(own, {"max_steps": lengths[index]} | (of_ramp if own.keys() & RAMP else {}))
        settled.append(overridden(own, {"warmup_steps": warmup}) if own.keys() & SCHEDULE else own)
        if index == 0:
            values = updated(values, {"max_steps": lengths[0], "warmup_steps": warmup} | of_ramp)

    values = updated(values, {"phases": settled}) if values["phases"] else values
    values = _filled(without(values, *settings_with(OnResume.THIS_START)), eval_every=max(100, sum(lengths) // 20))
    has_same_phases = stored and len(stored.settings["phases"]) == len(values["phases"])
    first_total = stored.history.first_total if stored and has_same_phases else sum(lengths)
    return values, {"warmup_basis": warmup_basis, "first_total": first_total}


def _phase_length(phase: Settings, samples_per_epoch: int) -> int:
    """The steps that a phase asks for. A run without phases is one."""
    length = phase.length or Duration(_STEPS_BEFORE_REHEARSAL, "steps")
    if length.unit == "steps":
        return int(length.value)
    samples, ramp = length.samples(phase.max_seq_length, samples_per_epoch), _ramp(phase, 1, 0)
    return math.ceil(ramp.steps_for(samples) if ramp.steps else 2 * samples / (ramp.initial + ramp.final))


def _run_lengths(
    values: Values, phases: Sequence[Settings], asked: list[int], stored: Plan | None, budget_steps: int | None
) -> tuple[list[int], list[int]]:
    """The steps of each phase: now, and as the run began. A length of the whole run scales what its phases ask for."""
    total = budget_steps
    if values["phases"] and values["max_tokens"]:
        tokens = sum(n * each.global_batch_size * each.max_seq_length for n, each in zip(asked, phases, strict=True))
        total = math.ceil(sum(asked) * values["max_tokens"] / tokens)
    elif values["phases"] and values["max_steps"]:
        total = values["max_steps"]

    if stored and len(stored.phases) == len(asked) and (total or values["budget_minutes"]):
        # The phases keep the lengths that they had, and a new total moves the end of the last.
        lengths = [each.steps for each in stored.phases]
        first_lengths = asked if lengths == asked else _shared_out(stored.history.first_total, asked)
        lengths[-1] += (total or sum(lengths)) - sum(lengths)
        if lengths[-1] < 1:
            raise UserError(f"a length of {total} steps ends before the run's last phase begins")
        return lengths, first_lengths
    if total and total < len(asked):
        raise UserError(f"{total} steps are too few for {len(asked)} phases")
    lengths = _shared_out(total, asked) if total else asked
    if sum(lengths) > _MOST_STEPS:
        raise UserError(
            f"this plan has {sum(lengths):,} steps, over the limit of {_MOST_STEPS:,}: raise --global-batch-size"
        )
    return lengths, lengths


def _shared_out(total: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers of at least 1, in these proportions."""
    ends = [0]
    for number, part in enumerate(accumulate(shares), 1):
        ends.append(min(max(round(total * part / sum(shares)), ends[-1] + 1), total - len(shares) + number))
    return [end - start for start, end in pairwise(ends)]


def _ramp(phase: Settings, factor: float, unstated_steps: int) -> BatchRamp:
    """One whose length is not stated takes `unstated_steps`."""
    if not (phase.initial_batch_size and phase.ramp):
        return BatchRamp.of(phase, unstated_steps if phase.initial_batch_size else 0)
    steps = phase.ramp.value
    if phase.ramp.unit == "tokens":
        mean_batch = (phase.initial_batch_size + phase.global_batch_size) / 2
        steps = max(1, round(phase.ramp.samples(phase.max_seq_length) / mean_batch))
    return BatchRamp.of(phase, max(1, round(steps * factor)))


def _warmup(phase: Settings, ramp: BatchRamp, basis: int, factor: float) -> float:
    """A proportion is of `basis` steps."""
    value, unit = phase.warmup or (0, "steps")
    if unit == "tokens":
        return round(ramp.steps_for(factor * value / phase.max_seq_length), 6)
    return round(value * basis, 6) if unit == "proportion" else value * factor


# The rest


def _generator_width(width: int) -> int | None:
    """A quarter of the model's, in whole heads of 64. None stands for the model's own, where that is under one head."""
    return -(-width // 256) * 64 if width >= 64 else None


def _order_seed(settings: Settings, origin: Origin | None) -> int:
    """A run that starts from one of ours gets an order of its own, or with the same seed it would replay that one's."""
    if not (origin and settings.new_sample_order):
        return settings.seed
    weights = Path(origin.saved.location, "model.safetensors")
    if record := origin.saved.record:
        seed, order_seed = record["settings"]["seed"], record["history"]["order_seed"]
        start: object = [seed, None if order_seed == seed else order_seed, record["step"]]
    elif weights.is_file() and holds_our_tokenizer(weights.parent):
        start = file_digest(weights)
    else:
        return settings.seed
    return int(digest([settings.seed, start]), 16) % 2**63


def _minimal_pairs(settings: Settings) -> MinimalPairs | None:
    if not settings.eval_pairs:
        return None
    return read_minimal_pairs(settings.eval_pairs, settings.encoding, settings.eval_samples)
