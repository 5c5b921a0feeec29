"""The objective that a plan asks for, with its teacher and the modules that it trains beside the model."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash

from pretrain import optim
from pretrain.config.data import PAIRS, CorpusSettings
from pretrain.config.settings import ROTARY, ObjectiveSettings, Plan, Settings, flag
from pretrain.data import Tokenizer
from pretrain.data.cache import cache_folder
from pretrain.data.read.folders import is_corpus
from pretrain.data.tokenize.choose import find_tokenizer
from pretrain.engines.autograd import AutogradEngine
from pretrain.errors import UserError
from pretrain.model import Encoder, Ops, choose_ops
from pretrain.model.encoder import WORD_HEAD
from pretrain.model.io import pretrained
from pretrain.objectives import Objective, objective_named
from pretrain.objectives.objective import Setup
from pretrain.objectives.sampled_softmax import Candidates, SampledMaskedLM
from pretrain.objectives.teacher import Distillation, Teacher
from pretrain.parallel import Group
from pretrain.store.locate import find_source
from pretrain.ticker import Ticker
from pretrain.trainer import Trainer
from pretrain.trainer.precision import DTYPES

log = logging.getLogger(__name__)

_TEACHER_WEIGHT, _HIDDEN_WEIGHT = 0.8, 10.0
_FIT_STEPS, _FIT_TOKENS, _FIT_RATE = 200, 4096, 2e-3


def objective_of(names: Sequence[str], settings: Settings) -> type[Objective]:
    """`names` are the phases'."""
    first, *others = map(objective_named, names)
    if any(each is not first for each in others):
        raise UserError("phases may add or drop sentence pairs, but not train other heads: use --init-from for that")
    if settings.teacher and not issubclass(Distillation, first):
        raise UserError(f"--teacher teaches masked words, which --objective {names[0]} does not train the model on")
    for name in ObjectiveSettings.model_fields:
        if getattr(settings, name) is None or name in first.flags:
            continue
        if not name.startswith("teacher"):
            raise UserError(f"{flag(name)} has no effect on --objective {names[0]}")
        if not settings.teacher:
            raise UserError(f"{flag(name)} needs --teacher")
    return first


class TeacherSource:
    """Collective. What --teacher names. All that can be refused without its weights is, before the data is read."""

    def __init__(self, name: str, phases: Sequence[Settings], group: Group) -> None:
        self._name, self._group = name, group
        try:
            self._location = group.on_root(lambda: find_source(name, only_finished=True).location)
            self._config = pretrained.open_config(self._location, group)
            cache = cache_folder(phases[0].cache_dir, group)
            self._tokenizer = find_tokenizer([], CorpusSettings(tokenizer=self._location), cache, group)
            pretrained.check_vocabulary(self._config, self._tokenizer)
            pretrained.check_length(self._config, max(each.max_seq_length for each in phases))
        except UserError as error:
            raise UserError(f"--teacher: {str(error).removeprefix('--tokenizer ')}") from None

    def lend_tokenizer(self, chosen: dict[str, Any], settings: Settings) -> dict[str, Any]:
        """`chosen` are the settings that give the student's. One that would be trained is the teacher's instead."""
        is_asked_for = settings.tokenizer or settings.vocab_size or settings.tokenizer_type
        if is_asked_for or chosen.get("tokenizer") or self._group.on_root(lambda: _is_prepared(settings)):
            return chosen
        return {"tokenizer": self._location}

    def open(self, plan: Plan, tokenizer: Tokenizer, device: torch.device) -> Teacher:
        """`tokenizer` is the student's."""
        group, config = self._group, self._config
        _check_same_words(self._tokenizer, tokenizer, self._name)
        model, new = pretrained.open_model(config, self._location, group)
        weight = _TEACHER_WEIGHT if plan.teacher_weight is None else plan.teacher_weight
        if (hidden_weight := plan.teacher_hidden_weight) is None:
            hidden_weight = _HIDDEN_WEIGHT if WORD_HEAD in new else 0.0
        if WORD_HEAD in new:
            if plan.teacher_weight or not hidden_weight:
                raise UserError(
                    f"--teacher {self._name} has no masked-word head, so it can teach only its hidden states: "
                    "give it no --teacher-weight, and a --teacher-hidden-weight above 0"
                )
            weight = 0.0
        fingerprint = group.on_root(lambda: _fingerprint(model, new))
        group.broadcast_weights(list(model.requires_grad_(False).eval().to(device).state_dict().values()))
        ops = choose_ops(config.with_dropout(0.0), device, DTYPES[plan.wide_precision], group, compile=plan.compile)
        return Teacher(self._name, fingerprint, model, ops, tokenizer.vocab_size, weight, hidden_weight)


def _is_prepared(settings: Settings) -> bool:
    return any(is_corpus(Path(each)) for each in settings.data)


def _check_same_words(theirs: Tokenizer, ours: Tokenizer, name: str) -> None:
    if theirs.vocabulary() == ours.vocabulary():
        return
    difference = f"it has {theirs.vocab_size:,} tokens, and this run {ours.vocab_size:,}"
    for id in range(ours.vocab_size if ours.vocab_size == theirs.vocab_size else 0):
        if theirs.token(id) != ours.token(id):
            difference = f"token {id} is {theirs.token(id)!r} there, and {ours.token(id)!r} here"
            break
    raise UserError(
        f"--teacher {name} has another vocabulary ({difference}), so its predictions would stand for other words. "
        f"Give --tokenizer {name} to a new model or to `prepare`; with --init-from, add --new-tokenizer too"
    )


def _fingerprint(model: Encoder, absent_heads: Sequence[str]) -> str:
    """Of its weights and its attention. Its dropout, and whatever else cannot change a prediction, may differ."""
    config = model.config
    maths = [config.model_type, config.num_attention_heads, config.position_offset]
    maths += [getattr(config, name, None) for name in ROTARY]
    content = xxhash.xxh3_128(repr([*maths, *map(config.window, range(config.num_hidden_layers))]).encode())
    unset = tuple(prefix for prefix, head in model.heads.items() if head in absent_heads)
    for name, tensor in sorted(model.state_dict().items()):
        if name.startswith(unset):
            continue
        content.update(name.encode())
        content.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()


def build_objective(
    kind: type[Objective], model: Encoder, ops: Ops, teacher: Teacher | None, setup: Setup
) -> Objective:
    """Collective."""
    arguments = model, ops, setup.plan.wide_precision, setup.plan.objective.endswith(PAIRS)
    objective: Objective
    if candidates := _candidates(kind, model, setup):
        objective = SampledMaskedLM(*arguments, candidates)
    else:
        objective = Distillation(*arguments, teacher) if teacher else kind(*arguments)
    if (new := objective.prepare(setup)) and setup.origin:
        _fit(objective, new, setup)
    return objective


def _candidates(kind: type[Objective], model: Encoder, setup: Setup) -> Candidates | None:
    """Recipes ask for a sampled softmax, so a run that cannot use one goes on without."""
    plan = setup.plan
    if not plan.sampled_softmax:
        return None
    obstacles = {
        "on a GPU, whose CUDA graphs need fixed shapes": model.decoder[0].is_cuda,
        "with a --teacher": plan.teacher,
        f"with --objective {plan.objective}": not issubclass(SampledMaskedLM, kind),
        f"with --engine {plan.engine}": plan.engine != "torch",
        "on a model that trains through its stock module": not model.config.on_fast_path,
    }
    if reason := next((reason for reason, holds in obstacles.items() if holds), None):
        log.info("The softmax is over all words: --sampled-softmax has no effect %s", reason)
        return None
    return Candidates(setup.data.token_counts, model.config.vocab_size, plan.sampled_softmax)


def _fit(objective: Objective, new: Sequence[torch.Tensor], setup: Setup) -> None:
    """Only the weights that start new train at first, since their gradients would damage a trained model."""
    plan, group, model = setup.plan, setup.group, objective.model
    if not (steps := _FIT_STEPS if plan.head_steps is None else plan.head_steps):
        return
    log.info("Fitting what the objective adds to %s for %d steps, with that model frozen", plan.init_from, steps)
    trainable, fitted = [each for each in model.parameters() if each.requires_grad], set(map(id, new))
    for parameter in trainable:
        parameter.requires_grad_(id(parameter) in fitted)
    trainer = Trainer(
        model,
        AutogradEngine(objective),
        optim.Adam(_FIT_RATE, betas=(0.9, 0.98), weight_decay=0.0),
        schedule=optim.WarmupSchedule("linear", _FIT_RATE, steps, steps // 10),
        precision=plan.wide_precision,
        loss_scaler=optim.DynamicLossScaler(1024.0) if plan.wide_precision == "fp16" else None,
        reduction="sum",
        seed=plan.seed,
        group=group,
    )
    data = dataclasses.replace(setup.data, seed=setup.data.seed ^ 0x5EED)  # the run's own first batches stay unseen
    samples, ticker = min(plan.global_batch_size, -(-_FIT_TOKENS // plan.max_seq_length)), Ticker("step", steps)
    for step in range(steps):
        batches = data.batches(step, samples, group.rank, group.size, 1, objective.corrupt)
        trainer.step(objective.weigh(batches, group)[0])
        ticker.tick()
    for parameter in trainable:
        parameter.requires_grad_(True).grad = None
