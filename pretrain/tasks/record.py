"""What a fine-tuned model's folder remembers of its training and its test. It holds no local path."""

import contextlib
from pathlib import Path

from pydantic import BaseModel

from pretrain.store.files import write_json

FILE = "finetune.json"


class Record(BaseModel):
    version: int = 1
    task: str
    text_columns: list[str] = []  # of classes, a score or labels, where they tell one text from a pair
    train: str | None = None  # the file's name
    train_examples: int = 0
    test: str | None = None  # None for a part of the training file
    test_examples: int  # that were scored
    scores: dict[str, float | None]  # the usual one first
    settings: dict[str, int | float] = {}


def write_record(folder: Path, record: Record) -> None:
    write_json(folder / FILE, record.model_dump())


def read_record(location: str) -> Record | None:
    """A model works without it, so one that is missing or damaged is None."""
    with contextlib.suppress(OSError, ValueError):
        return Record.model_validate_json(Path(location, FILE).read_bytes())
    return None
