"""A saved model as a `transformers` folder or an ONNX file, which is verified before it is moved into place."""

import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pretrain.commands.export import ExportSettings, verification
from pretrain.commands.export.average import last_checkpoints, load_average
from pretrain.commands.export.onnx_graph import Network, encoder_of, output_names, write_int8, write_onnx
from pretrain.data import Tokenizer
from pretrain.errors import UserError
from pretrain.model import ModelConfig
from pretrain.model.encoder import WORD_HEAD, Encoder
from pretrain.model.io import output_folder, pretrained
from pretrain.model.io.huggingface import CLASSIFYING, save_stock, save_tokenizer, saved_for
from pretrain.parallel import Group
from pretrain.run.training_card import remarks_on, training_sections
from pretrain.store.lineage import exported_lineage
from pretrain.store.locate import SavedModel
from pretrain.tasks.model_card import Card, count_parameters, finetuning_sections
from pretrain.tasks.onnx_network import FILE, is_onnx_folder, require_packages
from pretrain.tasks.record import read_record, write_record
from pretrain.tasks.scoring import Measured, Test
from pretrain.tasks.trained import Trained, has_task_head, open_trained
from pretrain.units import size

log = logging.getLogger(__name__)

_MOST_LOST = 0.01  # by int8, of a score from 0 to 1


@dataclass(frozen=True)
class _Opened:
    network: Network
    tokenizer: Tokenizer
    kind: str  # as its card has it
    trained: Trained | None = None  # the model as it predicts, if it has a task
    new_heads: tuple[str, ...] = ()
    headed: Trained | None = None  # what `network` is part of, unless it is a pretraining model

    @property
    def config(self) -> ModelConfig:
        """That of its inputs, which may have fewer token types than its weights."""
        return self.trained.setup.config if self.trained else self.network.config


def write_export(source: SavedModel, settings: ExportSettings) -> dict[str, Any]:
    """Returns its part of the result."""
    _check(source, settings)
    averaged = last_checkpoints(source, settings.average_last) if settings.average_last else []
    model = _open(source.location, settings)
    if averaged:
        load_average(encoder_of(model.network), averaged)
    steps = [each.step for each in averaged] if len(averaged) > 1 else []
    if settings.test and not model.trained:
        raise UserError(f"--test scores a model with its task's head, and this export of {source.location} has none")
    test = Test(settings.test, model.trained, _reading(settings), Group()) if settings.test and model.trained else None

    result: dict[str, Any] = {}
    with output_folder.new_folder(settings.output_dir) as folder:
        lines = _write(model, folder, settings)
        sections = list(_history(source, folder, steps, settings))
        if test and model.trained:
            both = model.trained, open_trained(str(folder), settings, Group())
            before, after = (test.measure(each, torch.device("cpu"), "fp32") for each in both)
            if settings.int8:
                _refuse_loss(test, before, after)
            lines.append(test.summary(before, after))
            sections += ["## Scores of this export", *test.paragraphs({"Before": before, "After": after})]
            result = {"metric": before.metric, "before": vars(before), "after": vars(after)}
        _card(model, source, settings).write(folder, sections)
    if settings.int8 and not test:
        log.warning("what int8 costs on your task is not measured: export again with --test FILE to see it")
    step = f", step {source.record['step']}," if source.record else ""
    step = f", as the mean of steps {', '.join(map(str, steps))}," if steps else step
    return result | {"summary": "\n".join([f"Exported {source.location}{step} to {settings.output_dir}", *lines])}


def _reading(settings: ExportSettings) -> dict[str, Any]:
    return settings.model_dump(include=settings.model_fields_set)


def _refuse_loss(test: Test, before: Measured, after: Measured) -> None:
    if not before.scores[before.metric]:
        raise UserError(f"the model scores 0 on {test.name}, which thus cannot show what int8 costs: see --test")
    lost = round((before.scores[before.metric] or 0.0) - (after.scores[before.metric] or 0.0), 9)
    if lost > _MOST_LOST:
        raise UserError(
            f"int8 costs {100 * lost:.2f} points, more than the one that it may, so nothing was exported: "
            f"leave out --int8. {test.summary(before, after)}"
        )


def _check(source: SavedModel, settings: ExportSettings) -> None:
    if is_onnx_folder(source.location):
        raise UserError(f"{source.location} is an ONNX export already: give the model that it was made from")
    if settings.format == "onnx":
        require_packages("--format onnx", "onnx", "onnxruntime")
    elif not settings.head:
        raise UserError("--no-head is for --format onnx: transformers' AutoModel leaves the head out by itself")
    elif settings.int8:
        raise UserError("--int8 is for --format onnx")
    output_folder.check_free(settings.output_dir)


def _open(location: str, settings: ExportSettings) -> _Opened:
    """An embedder that was pretrained further keeps its masked-word head, but not in an ONNX file."""
    alone = Group()
    config = pretrained.open_config(location, alone)

    def with_its_head() -> _Opened:
        trained = open_trained(location, settings, alone, to_save=True)
        assert isinstance(trained.network, Network)
        kind = trained.task if settings.head else "encoder"
        return _Opened(trained.network, trained.setup.tokenizer, kind, trained if settings.head else None, (), trained)

    embeds = bool(config.sentence_files) and settings.format == "onnx"
    if saved_for(location, CLASSIFYING) or (settings.head and (embeds or has_task_head(location))):
        return with_its_head()
    _, tokenizer = pretrained.open_tokenizer(config, location, settings, alone)
    model, new = pretrained.open_model(config, location, alone)
    if WORD_HEAD in new and settings.head:
        if config.sentence_files:
            return with_its_head()
        raise UserError(
            f"{location} has neither a masked-word head nor one for a task. It is a transformers model already, "
            "so use it as it is, or export its encoder alone with --format onnx --no-head"
        )
    kind = "encoder" if not settings.head else "search" if config.sentence_files else "masked words"
    scored = open_trained(location, settings, alone) if kind == "search" and settings.test else None
    return _Opened(model.eval(), tokenizer, kind, scored, tuple(new))


def _write(model: _Opened, folder: Path, settings: ExportSettings) -> list[str]:
    """Returns what its checks have found."""
    network, config = model.network, model.config
    save_tokenizer(model.tokenizer, config, folder, model.trained.setup.max_length if model.trained else None)
    if model.headed:
        model.headed.write(folder)
    else:
        assert isinstance(network, Encoder)
        save_stock(network, folder)
    verification.check_tokenizer(model.tokenizer, folder)
    if settings.format == "hf":
        return [verification.check_stock(network, config, folder)]
    (folder / "model.safetensors").unlink()
    if not settings.int8:
        write_onnx(network, config, folder / FILE, settings.head)
        return [verification.check_onnx(network, config, folder / FILE, settings.head)]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_onnx(network, config, whole := Path(scratch, FILE), settings.head)
        exact = verification.check_onnx(network, config, whole, settings.head)
        before = sum(path.stat().st_size for path in Path(scratch).iterdir())
        write_int8(whole, folder / FILE)
    rounded = verification.check_int8(network, config, model.tokenizer, folder / FILE)
    return [exact, f"In int8 it takes {size((folder / FILE).stat().st_size)} in place of {size(before)}. {rounded}"]


def _history(source: SavedModel, folder: Path, averaged: list[int], settings: ExportSettings) -> Iterator[str]:
    """The card's sections on the model's training. A fine-tune's record goes with it."""
    if source.record:
        yield from training_sections(source.record, source.run, averaged)
    elif settings.head and (record := read_record(source.location)):
        write_record(folder, record)
        yield from finetuning_sections(record)
    else:
        yield from ["## Training", "No record of its training came with it."]


def _card(model: _Opened, source: SavedModel, settings: ExportSettings) -> Card:
    config, record, is_onnx = model.config, read_record(source.location), settings.format == "onnx"
    remarks = remarks_on(source.record, config) if source.record else []
    if model.new_heads and not is_onnx:
        remarks.append(f"These parts have random weights: {', '.join(model.new_heads)}.")
    if settings.int8:
        remarks.append("Its weights are rounded to int8. Only the scores of this export, if any, were measured so.")
    return Card(
        name=settings.output_dir.expanduser().resolve().name,
        kind=model.kind,
        config=config,
        lineage=exported_lineage(source),
        parameters=count_parameters(model.network),
        remarks=remarks,
        takes_pairs=bool(record and len(record.text_columns) > 1),
        onnx_outputs=list(output_names(model.network, settings.head)) if is_onnx else (),
    )
