"""Fine-tune one model with each seed, combine the scores, and save the best seed's model."""

import logging
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from pretrain.cli.saving import save_all
from pretrain.commands.finetune import FinetuneSettings
from pretrain.model.io import output_folder
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device
from pretrain.privacy import public_name
from pretrain.store.lineage import lineage_from
from pretrain.store.locate import agree_on_source
from pretrain.tasks.fine_tuner import FineTuner
from pretrain.tasks.kinds.table import open_task
from pretrain.tasks.model_card import Card, count_parameters, finetuning_sections
from pretrain.tasks.record import Record, write_record
from pretrain.tasks.results import check_new, rounded
from pretrain.tasks.row_files import write_rows
from pretrain.tasks.splits import sizes
from pretrain.tasks.tuning import tune

log = logging.getLogger(__name__)


def finetune_each_seed(settings: FinetuneSettings, group: Group) -> dict[str, Any]:
    """Collective. The test file is scored after the last step, and chooses nothing."""
    source = agree_on_source(settings.model, settings.step, group)
    lineage = lineage_from(source)  # now, since a live run may delete its checkpoint
    group.stall_timeout = settings.stall_timeout
    device = take_device(settings.device, group, share=settings.share_gpus)
    group.on_root(lambda: _check_outputs(settings))
    task = open_task(settings, group)
    metric = task.metric(settings.metric)
    tuner = FineTuner(task, task.head.start(source.location, settings, group), settings, device, group)
    if tuner.steps:
        rates = " or ".join(
            f"{rate:g}" for rate in settings.learning_rates or [settings.learning_rate or tuner.default_rate]
        )
        plan = f"{tuner.steps:,}", settings.global_batch_size, settings.epochs, rates, tuner.precision
        log.info("Plan     %s steps of %d (%g epochs), adam at %s, %s", *plan)

    # The model that is kept is the best on the dev examples, or else the first.
    scores, choices, best, best_merit = [], [], 0, -math.inf
    for number, seed in enumerate(settings.all_seeds):
        tuned = tune(tuner, seed)
        test = tuner.test(tuned.fit, seed)
        dev = task.scores(tuner.statistics(tuned.fit, "dev")) if "dev" in task.splits else {}
        scores.append(
            task.scores(test) | task.breakdown(test) | tuner.whole_test(tuned.fit) | ({"dev": dev} if dev else {})
        )
        tuning = {"tuning": tuned.tuning()} if tuned.tried else {}
        choices.append({"learning_rate": tuned.rate, "seed": seed} | tuning)
        if (merit := metric.merit(dev.get(metric.name))) > best_merit or number == 0:
            best, best_merit, fit = number, merit, tuned.fit
        del tuned  # frees its model before the next seed's is made

    result: dict[str, Any] = source.describe() | rounded(_over_seeds(statistics.fmean, scores))
    result |= {"task": task.name, "metric": metric.name}
    if len(scores) > 1:
        deviations = _over_seeds(statistics.stdev, scores)
        result["std"] = {each.name: rounded(deviations[each.name]) for each in task.metrics}
        result["seeds"] = [choice | rounded(own) for choice, own in zip(choices, scores, strict=True)]
    result |= task.description | task.describe_model(tuner.start) | {"max_seq_length": tuner.start.max_length}
    result |= sizes(task.splits) | {f"{name}_truncated": data.texts.truncated for name, data in tuner.data.items()}
    result |= {"steps": tuner.steps} | choices[best]

    def save_model() -> None:
        if (folder := settings.output_dir) and fit.model:
            log.info("Saving the model, which scores %s %s", metric.name, rounded(scores[best][metric.name]))
            with output_folder.new_folder(folder) as scratch:
                task.head.save(fit.model, tuner.start, scratch)
                record = _record(tuner, settings, scores[best], choices[best])
                write_record(scratch, record)
                is_reranker = tuner.start.is_cross_encoder
                card = Card(
                    name=folder.expanduser().resolve().name,
                    kind="score" if is_reranker else task.name,
                    config=tuner.start.config,
                    lineage=lineage,
                    parameters=count_parameters(fit.model),
                    takes_pairs=is_reranker or len(record.text_columns) > 1,
                )
                card.write(scratch, finetuning_sections(record))

    def save_predictions() -> None:
        if settings.predictions:
            write_rows(settings.predictions, task.test_rows(fit.predictions["test"]))

    save_all(result, group, save_model, save_predictions)  # in this order, since the file may belong in the folder
    return result


def _record(tuner: FineTuner, settings: FinetuneSettings, scores: dict[str, Any], choice: dict[str, Any]) -> Record:
    task, files = tuner.task, {name: public_name(str(path)) for name, path in settings.files.items()}
    names = dict.fromkeys([tuner.metric.name, *(each.name for each in task.metrics)])
    record = Record(
        task=task.name,
        text_columns=task.description.get("text_columns", []),
        test=files.get("test"),
        test_examples=int(task.splits["test"].scored.sum()),
        scores={name: rounded(scores[name]) for name in names},
    )
    if tuner.steps:
        record.train, record.train_examples = files["train"], len(task.splits["train"])
        record.settings = settings.model_dump(include={"epochs", "global_batch_size"})
        record.settings |= {name: choice[name] for name in ("learning_rate", "seed")}
        record.settings["max_seq_length"] = tuner.start.max_length
    return record


def _check_outputs(settings: FinetuneSettings) -> None:
    if settings.output_dir:
        output_folder.check_free(settings.output_dir)
    if settings.predictions:
        check_new(settings.predictions, "--predictions", settings.output_dir)


def _over_seeds(combine: Callable[[Sequence[float]], float], values: list[Any]) -> Any:
    """Combines the scores in nested mappings. Counts are the same for every seed."""
    if isinstance(values[0], dict):
        return {name: _over_seeds(combine, [each[name] for each in values]) for name in values[0]}
    return None if None in values else values[0] if isinstance(values[0], int) else combine(values)
