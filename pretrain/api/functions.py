"""One function a command. Keywords are its flags, with underscores. Under a launcher, all ranks make the same calls."""

import logging
import math
import os
from collections.abc import Sequence
from typing import Any

from pretrain.api.call import call, from_keywords, pass_on
from pretrain.api.results import CompareResult, EvaluateResult, ExportResult, FinetuneResult, PrepareResult, TrainResult
from pretrain.commands.evaluate import evaluate as evaluate_model
from pretrain.commands.export.export import export as export_model
from pretrain.commands.report.review import review
from pretrain.commands.report.words import verdict
from pretrain.config.commands import (
    CompareSettings,
    EvaluateSettings,
    ExportSettings,
    FinetuneSettings,
    PrepareSettings,
)
from pretrain.config.settings import Settings
from pretrain.data.corpus.prepare import prepare as prepare_corpus
from pretrain.data.corpus.storage import Corpus
from pretrain.data.summary import describe
from pretrain.errors import UserError
from pretrain.run.metric_rows import eval_accuracy, eval_loss
from pretrain.run.supervision.signals import Signals
from pretrain.run.train import train as train_run
from pretrain.store.locate import agree_on_source
from pretrain.store.run_folder import RunFolder
from pretrain.tasks.compare.compare import compare as compare_models
from pretrain.tasks.finetune import finetune as finetune_model

log = logging.getLogger(__name__)

Model = str | os.PathLike[str]  # a run's folder, a checkpoint, a transformers folder or a hub name


def train(**settings: Any) -> TrainResult:
    """Pretrain a model, adapt one with `init_from`, or resume the run in `output_dir`. See `pretrain --help`.

    Ctrl-C saves the run, and then raises KeyboardInterrupt.
    """
    given, signals = from_keywords(Settings, settings), Signals()
    with call() as group:
        train_run(given, group, signals)
        received = max(group.gather(signals.received))
        outcome = group.on_root(lambda: _outcome(RunFolder(given.output_dir)))
    if received:
        pass_on(received)
    return TrainResult(**outcome)


def prepare(**settings: Any) -> PrepareResult:
    """Tokenize `data` into `output_dir`, which `train` then takes as its `data`. See `pretrain prepare --help`."""
    given = from_keywords(PrepareSettings, settings)
    folder = given.output_dir.expanduser().absolute()
    with call() as group:
        prepare_corpus(given, folder, group)
        group.on_root(lambda: log.info("%s", describe(folder)))
        facts = group.on_root(lambda: Corpus(folder).manifest)
    return PrepareResult(
        output_dir=folder, **{name: facts[name] for name in PrepareResult.model_fields if name in facts}
    )


def evaluate(model: Model, **settings: Any) -> EvaluateResult:
    """Score a model on the masked words of `data`, or on minimal `pairs`. See `pretrain evaluate --help`."""
    given = from_keywords(EvaluateSettings, settings | {"model": model})
    with call() as group:
        return EvaluateResult(**evaluate_model(agree_on_source(given.model, given.step, group), given, group))


def finetune(model: Model, **settings: Any) -> FinetuneResult:
    """Train a model on the labelled file `train`, and score it on `test`. See `pretrain finetune --help`."""
    given = from_keywords(FinetuneSettings, settings | {"model": model})
    with call() as group:
        source = agree_on_source(given.model, given.step, group)
        return FinetuneResult(**source.describe(), **finetune_model(source.location, given, group))


def compare(*models: Model | Sequence[Model], **settings: Any) -> CompareResult:
    """Fine-tune each model with several seeds, and judge it against the first. See `pretrain compare --help`.

    The models are given one by one, as one list, or as `models=[...]`.
    """
    if models and "models" in settings:
        raise UserError("give the models by position or as models=, not both")
    given = from_keywords(CompareSettings, {"models": models[0] if len(models) == 1 else models} | settings)
    with call() as group:
        sources = [agree_on_source(name, given.step, group).describe() for name in given.models]
        return CompareResult(**compare_models(sources, given, group))


def export(model: Model, **settings: Any) -> ExportResult:
    """Write a model to `output_dir` for other tools, and check it in them. See `pretrain export --help`."""
    given = from_keywords(ExportSettings, settings | {"model": model})
    with call() as group:
        source = agree_on_source(given.model, given.step, group)
        summary = group.on_root(lambda: export_model(source, given))
    folder = given.output_dir.expanduser().absolute()
    return ExportResult(**source.describe(), output_dir=folder, format=given.format, summary=summary)


def _outcome(folder: RunFolder) -> dict[str, Any]:
    """From the folder, so that a run which had finished before gives the same result again."""
    found = review(folder)
    last, loss = found.evaluations[-1] if found.evaluations else {}, found.columns["loss"][-1:].tolist()
    return {name: found.status[name] for name in ("state", "step", "max_steps")} | {
        "output_dir": str(folder.path),
        "model": str(folder.model) if found.status["state"] == "finished" else None,
        "loss": next(filter(math.isfinite, loss), None),
        "eval_loss": eval_loss(last),
        "eval_accuracy": eval_accuracy(last) if last else None,
        "verdict": verdict(found),
        "eval_before": found.monitor.facts.eval_before,
        "evaluations": found.evaluations,
    }
