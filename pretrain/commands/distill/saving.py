"""A student's folder, with its record and its card."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrain.commands.export import verification
from pretrain.commands.export.onnx_graph import Network
from pretrain.model.io import output_folder
from pretrain.model.io.huggingface import save_tokenizer
from pretrain.store.lineage import Lineage
from pretrain.tasks.model_card import Card, code, count_parameters
from pretrain.tasks.record import Record, write_record
from pretrain.tasks.trained import Trained

log = logging.getLogger(__name__)


def save_student(
    student: Trained, result: dict[str, Any], record: Record, lineage: Lineage, scores: list[str], takes_pairs: bool
) -> None:
    """`scores` has the card's paragraphs on the test."""
    network, config, place = student.network.cpu(), student.setup.config, Path(result["output_dir"])
    assert isinstance(network, Network)
    with output_folder.new_folder(place) as folder:
        save_tokenizer(student.setup.tokenizer, config, folder, student.setup.max_length)
        student.write(folder)
        log.info("%s", verification.check_stock(network, config, folder))
        write_record(folder, record)
        card = Card(place.resolve().name, student.task, config, lineage, count_parameters(network), (), takes_pairs)
        card.write(folder, [*_sections(result), *scores])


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
