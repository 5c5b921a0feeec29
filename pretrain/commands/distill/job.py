"""Labels the texts with the teacher, trains the student on those answers, and measures and saves it."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain import optim
from pretrain.cli.saving import save_all
from pretrain.commands.distill import DistillSettings
from pretrain.commands.distill.student import Imitation, imitation, shallower
from pretrain.commands.distill.texts import encode, read_texts
from pretrain.commands.export import verification
from pretrain.commands.export.onnx_graph import Network
from pretrain.data.arrays import Ints
from pretrain.errors import UserError
from pretrain.model import choose_ops
from pretrain.model.classifier import Classifier
from pretrain.model.io import output_folder
from pretrain.model.io.sentence_transformers import is_cross_encoder
from pretrain.model.networks import Embedder, Tagger
from pretrain.model.transfer.resize import spread_layers
from pretrain.optim.schedules import rate_for_width
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device
from pretrain.store.lineage import Lineage, lineage_from
from pretrain.store.locate import agree_on_source
from pretrain.tasks.answering import Answering
from pretrain.tasks.encoding import EncodedTexts
from pretrain.tasks.model_card import Card, code, count_parameters
from pretrain.tasks.onnx_network import is_onnx_folder
from pretrain.tasks.record import Record, read_record, write_record
from pretrain.tasks.results import rounded
from pretrain.tasks.scoring import Measured, Test
from pretrain.tasks.task import MicroBatch
from pretrain.tasks.trained import Trained, has_task_head, open_trained
from pretrain.tasks.training import Steps, train, training_runner
from pretrain.ticker import Ticker
from pretrain.trainer.precision import DTYPES, Precision

log = logging.getLogger(__name__)

_EPOCHS, _MOST_EPOCHS, _FEWEST_TOKENS = 3, 20, 2_000_000
_RATE_AT_128, _POWER = 6e-4, 0.6
_WORD_RATE = 5.0  # times that of the layers, since a word's row is in few steps


@dataclass(frozen=True)
class _Machine:
    settings: DistillSettings
    device: torch.device
    group: Group

    def answers(self, model: Trained, texts: EncodedTexts, passes: int = 1) -> tuple[Tensor, float]:
        """Collective. The model's outputs, and the seconds of the fastest pass on rank 0."""
        own, width = self.settings, len(model.head.labels) or getattr(model.network, "width", 0)
        answering = Answering(model, self.device, own.precision, own.micro_batch_size, self.group, together=True)
        ticker, seconds = Ticker("text", passes * -(-len(texts) // self.group.size)), math.inf
        for _ in range(passes):
            started = time.perf_counter()
            outputs = answering.attempt(lambda run: run.outputs(texts, width, lambda each: each, ticker)).cpu()
            seconds = min(seconds, time.perf_counter() - started)
        return outputs, self.group.on_root(lambda: seconds)


def distill_model(settings: DistillSettings, group: Group) -> dict[str, Any]:
    """Collective."""
    source, group.stall_timeout = agree_on_source(settings.model, settings.step, group), settings.stall_timeout
    lineage = lineage_from(source)
    machine = _Machine(settings, take_device(settings.device, group, share=settings.share_gpus), group)
    group.on_root(lambda: output_folder.check_free(settings.output_dir))
    teacher = _open_teacher(source.location, settings, group)
    record = group.build(lambda: read_record(source.location))
    depths = spread_layers(teacher.setup.config.num_hidden_layers, settings.layers)
    student = group.build(lambda: shallower(teacher, depths))
    test = Test(settings.test, teacher, _test_flags(teacher, settings), group) if settings.test else None

    texts = group.build(lambda: read_texts(teacher, record.text_columns if record else [], settings))
    reranks = group.on_root(lambda: _reranks(teacher, record, test))
    encoding = partial(encode, teacher, are_words=texts.are_words, reranks=reranks, seed=settings.seed)
    training, held_out = group.build(lambda: (encoding(texts.training), encoding(texts.held_out)))
    steps = _steps(training, settings)
    rate = settings.learning_rate or rate_for_width(_RATE_AT_128, teacher.setup.config.hidden_size, _POWER)
    log.info(
        "Data     %s sequences of %s tokens, from %s texts",
        *(f"{len(x):,}" for x in (training, training.ids, texts.training)),
    )
    log.info("Plan     layers %s, %s steps of %d, adam at %g", depths, f"{steps.count:,}", steps.batch_size, rate)

    before = test.measure(teacher, machine.device, settings.precision) if test else None
    answers = machine.answers(teacher, training)[0]
    lesson = imitation(teacher.task, answers)
    teacher.network.cpu()
    _train(student, training, answers, lesson, steps, rate, machine)

    (ours, fast), (theirs, slow) = (machine.answers(each, held_out, passes=2) for each in (student, teacher))
    rows = held_out.outputs_of(np.arange(len(held_out)))
    result: dict[str, Any] = source.describe()
    result |= {"output_dir": str(settings.output_dir.expanduser().absolute()), "layers": depths}
    result |= {"task": "rerank" if reranks else teacher.task, "agreement_by": lesson.agreement_by}
    result |= {
        "agreement": rounded(float(lesson.agreement(ours[rows], theirs[rows]))),
        "speedup": round(slow / fast, 2),
    }
    result |= {
        "texts": len(texts.training),
        "held_out": len(texts.held_out),
        "steps": steps.count,
        "learning_rate": rate,
    }
    scored = (
        {"Teacher": before, "Student": test.measure(student, machine.device, settings.precision)}
        if test and before
        else {}
    )
    result |= _kept(*scored.values()) if scored else {}

    sections = [*_sections(result), *(test.paragraphs(scored) if test else ())]
    columns = record.text_columns if record else []
    own = Record(task=result["task"], text_columns=columns, test_examples=0, scores={})
    if test:
        own.test, own.test_examples, own.scores = test.name, len(test.examples), result["student"]["scores"]
    takes_pairs = reranks or (len(texts.training[0]) == 2 and not texts.are_words)
    save_all(result, group, partial(_save, student, own, lineage, takes_pairs, sections, settings))
    return result


def _open_teacher(location: str, settings: DistillSettings, group: Group) -> Trained:
    if group.on_root(lambda: is_onnx_folder(location)):
        raise UserError(f"{location} is an ONNX export: distill the model that it was made from, and export that")
    teacher = open_trained(location, settings, group, to_save=True)
    teacher.require_one_score()
    if not group.on_root(lambda: bool(teacher.setup.config.sentence_files) or has_task_head(location)):
        raise UserError(f"{location} has no task yet, so it has no answers to teach: fine-tune it first")
    if teacher.task == "answers":
        raise UserError(f"{location} answers questions, and distill takes a classifier, tagger, embedder or reranker")
    if settings.layers >= (layers := teacher.setup.config.num_hidden_layers):
        raise UserError(f"--layers {settings.layers} must be fewer than the {layers} of {location}")
    return teacher


def _test_flags(teacher: Trained, settings: DistillSettings) -> dict[str, Any]:
    """One --text-column is that of --data, if the test is a search."""
    is_of_data = teacher.task == "search" and len(settings.text_column) == 1
    return settings.model_dump(
        include=settings.model_fields_set - ({"text_column", "no_header"} if is_of_data else set())
    )


def _reranks(teacher: Trained, record: Record | None, test: Test | None) -> bool:
    """Whether a model with one output is known to read a query and a passage. Another may score single texts."""
    network = teacher.network
    if teacher.task != "score" or not isinstance(network, Classifier):
        return False
    if record:
        return record.task in ("search", "rerank")
    return bool(
        network.head_entries or is_cross_encoder(network.config.sentence_files) or (test and test.examples.passages)
    )


def _steps(texts: EncodedTexts, settings: DistillSettings) -> Steps:
    """As in pretraining, a step has about the root of the job's tokens."""
    tokens, rows = len(texts.ids), len(texts)
    epochs = settings.epochs or min(max(_EPOCHS, _FEWEST_TOKENS / tokens), _MOST_EPOCHS)
    size = settings.global_batch_size or min(rows, max(8, round(math.sqrt(epochs * tokens) * rows / tokens)))
    return Steps(math.ceil(epochs * rows / size), size, rows, 0.05, settings.seed)


def _train(
    student: Trained,
    texts: EncodedTexts,
    answers: Tensor,
    lesson: Imitation,
    steps: Steps,
    rate: float,
    machine: _Machine,
) -> None:
    network, device, group = student.network.to(machine.device).train(), machine.device, machine.group
    assert isinstance(network, Classifier | Tagger | Embedder)
    precision: Precision = machine.settings.precision or ("fp16" if device.type == "cuda" else "fp32")
    ops, longest = choose_ops(network.config, device, DTYPES[precision], group), int(np.diff(texts.offsets).max())
    run = training_runner(network, ops, precision, longest, machine.settings.micro_batch_size, group)

    def share(rows: Ints, terms: int) -> Tensor:
        network.train(not isinstance(network, Embedder))  # dropout would only add noise to a vector
        return lesson.loss(run(texts, rows).float(), run.tensor(answers.numpy()[texts.outputs_of(rows)])) / terms

    def micro_batches(rows: Ints, _key: int) -> list[MicroBatch]:
        own, terms = np.array_split(rows, group.size)[group.rank], len(texts.outputs_of(rows))
        return [partial(share, part, terms) for part in run.split(texts, own)]

    words = network.config.vocab_size
    tables = [name for name, each in network.named_parameters() if each.requires_grad and each.shape[:-1] == (words,)]
    overrides = {name: {"rate_factor": _WORD_RATE} for name in tables}
    adam = optim.Adam(rate, betas=(0.9, 0.98), epsilon=1e-8, weight_decay=0.0, overrides=overrides)
    train(run, micro_batches, adam, steps, precision)
    network.eval().zero_grad()


def _kept(teacher: Measured, student: Measured) -> dict[str, Any]:
    before, after = (each.scores[teacher.metric] or 0.0 for each in (teacher, student))
    scores = {"teacher": vars(teacher), "student": vars(student), "kept": after / before if before > 0 else None}
    return {"metric": teacher.metric, **rounded(scores)}


def _sections(result: dict[str, Any]) -> Iterator[str]:
    yield "## Training"
    yield (
        f"It began with layers {', '.join(map(str, result['layers']))} of its teacher, and learned that model's "
        f"answers to {result['texts']:,} texts in {result['steps']:,} steps."
    )
    yield "## Scores"
    yield (
        f"On {result['held_out']:,} texts that were held out, its agreement with the teacher is {result['agreement']} "
        f"({code(result['agreement_by'])}), at {result['speedup']} times the speed."
    )


def _save(
    student: Trained,
    record: Record,
    lineage: Lineage,
    takes_pairs: bool,
    sections: list[str],
    settings: DistillSettings,
) -> None:
    network, config = student.network.cpu(), student.setup.config
    assert isinstance(network, Network)
    with output_folder.new_folder(settings.output_dir) as folder:
        student.write(folder)
        log.info("%s", verification.check_stock(network, config, folder))
        write_record(folder, record)
        name, parameters = settings.output_dir.expanduser().resolve().name, count_parameters(network)
        Card(name, student.task, config, lineage, parameters, takes_pairs=takes_pairs).write(folder, sections)
