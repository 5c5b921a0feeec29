"""Labels the texts with the teacher, trains the student on those answers, and measures and saves it."""

import logging
from functools import partial
from typing import Any

import numpy as np

from pretrain.cli.saving import save_all
from pretrain.commands.distill import DistillSettings
from pretrain.commands.distill.saving import save_student
from pretrain.commands.distill.student import Imitation, imitation, shallower
from pretrain.commands.distill.texts import encode, read_texts
from pretrain.commands.distill.training import Machine, plan_steps, tokens_to_train, train_student, usual_rate
from pretrain.commands.distill.variants import with_variants
from pretrain.errors import UserError
from pretrain.model.classifier import Classifier
from pretrain.model.io import output_folder
from pretrain.model.io.sentence_transformers import is_cross_encoder
from pretrain.model.transfer.resize import spread_layers
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device
from pretrain.store.lineage import lineage_from
from pretrain.store.locate import agree_on_source
from pretrain.tasks.encoding import EncodedTexts
from pretrain.tasks.onnx_network import is_onnx_folder
from pretrain.tasks.record import Record, read_record
from pretrain.tasks.results import rounded
from pretrain.tasks.scoring import Measured, Test
from pretrain.tasks.trained import Trained, has_task_head, open_trained

log = logging.getLogger(__name__)


def distill_model(settings: DistillSettings, group: Group) -> dict[str, Any]:
    """Collective."""
    source, group.stall_timeout = agree_on_source(settings.model, settings.step, group), settings.stall_timeout
    lineage = lineage_from(source)
    machine = Machine(settings, take_device(settings.device, group, share=settings.share_gpus), group)
    group.on_root(lambda: output_folder.check_free(settings.output_dir))
    teacher = _open_teacher(source.location, settings, group)
    record = group.build(lambda: read_record(source.location))
    depths = spread_layers(teacher.setup.config.num_hidden_layers, settings.layers)
    student = group.build(lambda: shallower(teacher, depths))
    test = Test(settings.test, teacher, _test_flags(teacher, settings), group) if settings.test else None

    columns, reranks = record.text_columns if record else [], group.on_root(lambda: _reranks(teacher, record, test))
    texts = group.build(lambda: read_texts(teacher, columns, settings))
    encoding = partial(encode, teacher, are_words=texts.are_words, reranks=reranks, seed=settings.seed)
    training, held_out = group.build(lambda: (encoding(texts.training), encoding(texts.held_out)))
    tokens, takes_pairs = tokens_to_train(training, settings), reranks or texts.are_pairs
    if isinstance(teacher.network, Classifier) and not takes_pairs:
        training = with_variants(training, teacher.setup, tokens - len(training.ids), settings.seed)
    steps = plan_steps(training, tokens, settings)
    rate = settings.learning_rate or usual_rate(teacher.setup.config.hidden_size)
    sizes = (f"{len(each):,}" for each in (training, training.ids, texts.training))
    log.info("Data     %s sequences of %s tokens, from %s texts", *sizes)
    log.info("Plan     layers %s, %s steps of %d, adam at %g", depths, f"{steps.count:,}", steps.batch_size, rate)

    before = test.measure(teacher, machine.device, settings.precision) if test else None
    answers = machine.answers(teacher, training)[0]
    imitated = imitation(teacher.task, answers)
    teacher.network.cpu()
    train_student(student, training, answers, imitated, steps, rate, machine)

    task, place = "rerank" if reranks else teacher.task, str(settings.output_dir.expanduser().absolute())
    result: dict[str, Any] = source.describe() | {"output_dir": place, "task": task, "layers": depths}
    result |= _agreement(student, teacher, held_out, imitated, machine)
    result |= {"texts": len(texts.training), "held_out": len(texts.held_out)}
    result |= {"steps": steps.count, "learning_rate": rate}
    own, paragraphs = Record(task=task, text_columns=columns, test_examples=0, scores={}), []
    if test and before:
        after = test.measure(student, machine.device, settings.precision)
        result, paragraphs = result | _kept(before, after), test.paragraphs({"Teacher": before, "Student": after})
        own.test, own.test_examples, own.scores = test.name, len(test.examples), rounded(after.scores)
    save_all(result, group, partial(save_student, student, result, own, lineage, paragraphs, takes_pairs))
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


def _agreement(
    student: Trained, teacher: Trained, texts: EncodedTexts, imitated: Imitation, machine: Machine
) -> dict[str, Any]:
    """Collective. The first pass of each warms it up."""
    (ours, fast), (theirs, slow) = (machine.answers(each, texts, passes=2) for each in (student, teacher))
    rows = texts.outputs_of(np.arange(len(texts)))  # a word without a token has no answer
    agreement = rounded(float(imitated.agreement(ours[rows], theirs[rows])))
    return {"agreement": agreement, "agreement_by": imitated.agreement_by, "speedup": round(slow / fast, 2)}


def _kept(teacher: Measured, student: Measured) -> dict[str, Any]:
    before, after = (each.scores[teacher.metric] or 0.0 for each in (teacher, student))
    scores = {"teacher": vars(teacher), "student": vars(student), "kept": after / before if before > 0 else None}
    return {"metric": teacher.metric, **rounded(scores)}
