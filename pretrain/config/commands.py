"""The settings of the commands that take a saved model: evaluate, finetune and export."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator

from pretrain.config.data import CorpusSettings
from pretrain.config.settings import Section, Settings


def _as_in_training(name: str) -> Any:
    """The default, limits and help of the training flag of this name."""
    return Settings.model_fields[name]


class SourceSettings(Section):
    """Model"""

    model: str
    """A run's folder, a checkpoint, a transformers folder or a hub name."""
    step: PositiveInt | None = None
    """Take a run's checkpoint of this step. Default: the finished model, or else the newest checkpoint."""
    tokenizer: str | None = None
    """A hub name, a folder or a vocab.txt, for a model that comes without its tokenizer."""
    cased: bool = False
    """Keep capitals and accents, for a vocab.txt with no configuration."""
    cache_dir: Path | None = _as_in_training("cache_dir")


class ReadingSettings(SourceSettings):
    """Files and hardware"""

    encoding: str = _as_in_training("encoding")
    device: Literal["auto", "cpu", "cuda"] = _as_in_training("device")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return CorpusSettings(encoding=name).encoding
        except ValidationError as error:
            raise error.errors()[0]["ctx"]["error"] from None


class EvaluateSettings(ReadingSettings):
    """Score a model on masked words of any text, and print one JSON object."""

    data: tuple[str, ...]
    """Files, folders, globs, prepared folders or hf:NAME hub datasets, scored together."""
    text_column: str = _as_in_training("text_column")
    document_break: Literal["blank-line", "line", "file"] = _as_in_training("document_break")
    objective: Literal["mlm+nsp", "mlm"] = "mlm"
    """Score plain text, or sentence pairs of which half have a random second part."""
    mask_rate: float = _as_in_training("mask_rate")
    whole_word_masking: bool = _as_in_training("whole_word_masking")
    max_seq_length: Annotated[int, Field(ge=8, le=65_536)] | None = None
    """The most tokens in a sequence. Default: 128, or less if the model or its run had less."""
    eval_samples: PositiveInt | None = None
    """Score only this many samples, evenly spread over the text. Default: all."""
    precision: Literal["fp16", "bf16", "fp32"] = "fp32"
    """Of the matrix products."""


class FinetuneSettings(ReadingSettings):
    """Train a model on labelled sentences or pairs, and print its score on others as one JSON object."""

    train: Path
    """The examples to learn from: a TSV, CSV, JSON Lines or Parquet file."""
    test: Path
    """The examples to score, with the same columns."""
    text_column: tuple[str, ...] = Field(default=(), max_length=2)
    """The column that holds the text, or the two that hold a pair. Default: found by name."""
    label_column: str | None = None
    """The column that holds the class or the score. Default: found by name."""
    task: Literal["classes", "score"] | None = None
    """Default: a score if the column is named score or holds fractions, and classes otherwise."""
    max_seq_length: Annotated[int, Field(ge=8, le=65_536)] | None = None
    """Longer examples are cut, and counted. Default: all that the model takes, up to 512."""
    epochs: float = Field(default=3.0, gt=0, le=10_000)
    """Passes over the training examples."""
    global_batch_size: int = Field(default=32, gt=0, le=2**24)
    """Examples in a step, over all ranks and micro-batches."""
    micro_batch_size: PositiveInt | None = None
    """The most examples in a micro-batch. Default: about 4,096 tokens."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. Default: from the model's width, 3e-4 for tiny to 3e-5 for base."""
    warmup_proportion: float = Field(default=0.1, ge=0, le=1)
    """The share of the steps over which the rate rises from 0. It then falls in a straight line."""
    weight_decay: float = _as_in_training("weight_decay")
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = _as_in_training("dropout")
    precision: Literal["fp16", "bf16", "fp32"] | None = None
    """Of the matrix products in training; the test is in fp32. Default: fp16 on GPUs, fp32 on CPUs."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the new head's weights, the order of examples and dropout."""
    output_dir: Path | None = None
    """Save the classifier in this new or empty folder, for stock transformers."""


class ExportSettings(SourceSettings):
    """Write a model for other tools, and check it in them."""

    output_dir: Path
    """The folder to write, which must be new or empty."""
    format: Literal["hf", "onnx"] = "hf"
    """A transformers folder, or an ONNX file for any batch size and length."""
    head: bool = True
    """Give the ONNX file the model's head, and so `logits` beside `last_hidden_state`."""
