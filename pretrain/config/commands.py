"""The settings of prepare, and of the commands that take a saved model: evaluate, finetune, compare and export."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from pretrain.config.data import CorpusSettings, DataFormat, Encoding
from pretrain.config.section import Section
from pretrain.config.settings import Settings, flag


def _as_in_training(name: str) -> Any:
    """The default, limits and help of the training flag of this name."""
    return Settings.model_fields[name]


class PrepareSettings(CorpusSettings):
    """Tokenize a corpus once, for any number of runs at any sequence length."""

    output_dir: Path
    """The folder to write, which training then takes as --data."""


class SourceSettings(Section):
    """Model"""

    step: PositiveInt | None = None
    """Take a run's checkpoint of this step. Default: the finished model, or else the newest checkpoint."""
    tokenizer: str | None = None
    """A hub name, a folder or a vocab.txt, for a model that comes without its tokenizer."""
    cased: bool = False
    """Keep capitals and accents, for a vocab.txt with no configuration."""
    cache_dir: Path | None = _as_in_training("cache_dir")


class OneModelSettings(SourceSettings):
    """Model"""

    model: str
    """A run's folder, a checkpoint, a transformers folder or a hub name."""


class ReadingSettings(SourceSettings):
    """Files and hardware"""

    encoding: Encoding = _as_in_training("encoding")
    device: Literal["auto", "cpu", "cuda"] = _as_in_training("device")
    share_gpus: bool = _as_in_training("share_gpus")
    stall_timeout: float = _as_in_training("stall_timeout")


class EvaluateSettings(ReadingSettings, OneModelSettings):
    """Score a model on masked words of any text, or on minimal pairs, and print one JSON object."""

    data: tuple[str, ...] = ()
    """Files, folders, globs, prepared folders or hf:NAME hub datasets, scored together."""
    pairs: tuple[str, ...] = ()
    """Files or folders of minimal pairs, with the columns sentence_good and sentence_bad, as BLiMP's."""
    data_format: DataFormat | None = _as_in_training("data_format")
    no_header: bool = _as_in_training("no_header")
    text_column: str = _as_in_training("text_column")
    keep_whitespace: bool | None = None
    """Keep line breaks, indents and runs of spaces. Default: as the model's run did, or else not."""
    document_break: Literal["blank-line", "line", "file"] = _as_in_training("document_break")
    objective: Literal["mlm+nsp", "mlm"] = "mlm"
    """Score plain text, or sentence pairs of which half have a random second part."""
    mask_rate: float = _as_in_training("mask_rate")
    whole_word_masking: bool = _as_in_training("whole_word_masking")
    max_seq_length: Annotated[int, Field(ge=8, le=65_536)] | None = None
    """The most tokens in a sequence of --data. Default: 128, or less if the model or its run had less."""
    eval_samples: PositiveInt | None = None
    """Score only this many samples of --data, and of --pairs, evenly spread. Default: all."""
    precision: Literal["fp16", "bf16", "fp32"] = "fp32"
    """Of the matrix products."""

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if not (self.data or self.pairs):
            raise ValueError("--data or --pairs is required")
        for_pairs = {*ReadingSettings.model_fields, "model", "data", "pairs", "eval_samples", "precision"}
        if not self.data and (idle := sorted(self.model_fields_set - for_pairs)):
            raise ValueError(f"{flag(idle[0])} is for --data, and has no effect on --pairs")
        return self


class LabelledDataSettings(ReadingSettings):
    """Labelled examples"""

    train: Path | None = None
    """The examples to learn from: a TSV, CSV, JSON Lines, Parquet, CoNLL or SQuAD file."""
    dev: Path | None = None
    """Examples that choose the learning rate, and which seed's model is saved."""
    test: Path
    """The examples to score, with the same columns."""
    task: Literal["classes", "score", "labels", "tags", "search"] | None = None
    """A class, a score or several labels for each text, a tag for each word, or a passage for each query.
    Default: what the file looks like."""
    text_column: tuple[str, ...] = Field(default=(), max_length=2)
    """The column of the text or the words, or the two of a pair or of a query and its passage. Default: by name."""
    label_column: str | None = None
    """The column that holds the class, the score, the labels, the tags or the relevance. Default: found by name."""
    no_header: bool = False
    """The files begin with an example, and columns are given by number, from 1."""
    tag_names: tuple[str, ...] = ()
    """What the tags 0, 1, 2... stand for, in files that have numbers for tags."""

    @property
    def files(self) -> dict[str, Path]:
        """Those that are given, the one to learn from first."""
        return {name: path.expanduser() for name in ("train", "dev", "test") if (path := getattr(self, name))}


class TaskSettings(LabelledDataSettings):
    """Fine-tuning"""

    alternatives: ClassVar = (("learning_rate", "learning_rates"),)

    max_seq_length: Annotated[int, Field(ge=8, le=65_536)] | None = None
    """Longer texts are cut, and counted; tagged sentences are read in windows. Default: the model's, up to 512."""
    epochs: float = Field(default=3.0, ge=0, le=10_000)
    """Passes over the training examples. With 0, --task search only scores, and needs no --train."""
    global_batch_size: int = Field(default=32, gt=0, le=2**20)
    """Examples in a step, over all ranks and micro-batches."""
    micro_batch_size: PositiveInt | None = None
    """The most examples in a micro-batch. Default: about 4,096 tokens."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. Default: finetune takes it from the task and the model's width, and compare tries a few."""
    learning_rates: tuple[PositiveFloat, ...] = Field(default=(), max_length=100)
    """Try these rates with each seed, and take the best on --dev, or else on a held-out part of --train."""
    metric: str | None = None
    """The score that chooses and compares, such as macro_f1. Default: the task's usual one."""
    warmup_proportion: float = Field(default=0.1, ge=0, le=1)
    """The share of the steps over which the rate rises from 0. It then falls in a straight line."""
    weight_decay: float = _as_in_training("weight_decay")
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = _as_in_training("dropout")
    precision: Literal["fp16", "bf16", "fp32"] | None = None
    """Of the matrix products in training; the test is in fp32. Default: fp16 on GPUs, fp32 on CPUs."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides the new head's weights, the order of examples and dropout."""
    seeds: int = Field(default=1, ge=1, le=1000)
    """Fine-tune this many times, with the seeds from --seed on, and give the means."""
    predictions: Path | None = None
    """Write the answers to the test examples to this new file: JSON Lines, or a table if it ends in .csv or .tsv."""

    @property
    def all_seeds(self) -> range:
        return range(self.seed, self.seed + (self.seeds if self.epochs else 1))

    @property
    def tunes(self) -> bool:
        """Whether the learning rate is to be chosen."""
        return bool(self.epochs and self.learning_rates)

    @property
    def training_flags(self) -> list[str]:
        """Those that were given and that only training uses."""
        in_scoring = {"max_seq_length", "epochs", "micro_batch_size", "metric", "predictions"}
        own = TaskSettings.model_fields.keys() - LabelledDataSettings.model_fields.keys()
        return [flag(name) for name in sorted(self.model_fields_set & own - in_scoring)]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.epochs and self.train is None:
            raise ValueError("--train is required")
        if self.learning_rate and self.learning_rates:
            raise ValueError("give --learning-rate or --learning-rates, not both")
        return self


class FinetuneSettings(TaskSettings, OneModelSettings):
    """Train a model on labelled examples, and print its scores on others as one JSON object."""

    output_dir: Path | None = None
    """Save the model in this new or empty folder, for stock transformers or sentence-transformers."""


class CompareSettings(TaskSettings):
    """Fine-tune several models with several seeds, and say which are better than the first, with 95% intervals."""

    models: tuple[str, ...] = Field(max_length=100)
    """Runs' folders, checkpoints, transformers folders or hub names. The first is the baseline."""
    seeds: int = Field(default=3, ge=1, le=1000)
    """Fine-tune each model this many times, with the seeds from --seed on."""
    output_dir: Path | None = None
    """The folder for the result, its plot and the finished fine-tunes' answers. Default: the cache."""

    @property
    def tunes(self) -> bool:
        return bool(self.epochs and not self.learning_rate)

    @model_validator(mode="after")
    def _has_a_rival(self) -> Self:
        if len(self.models) < 2:
            raise ValueError("compare needs at least two models; for one, use finetune --seeds N")
        return self


class ExportSettings(OneModelSettings):
    """Write a model for other tools, and check it in them."""

    output_dir: Path
    """The folder to write, which must be new or empty."""
    format: Literal["hf", "onnx"] = "hf"
    """A transformers folder, or an ONNX file for any batch size and length."""
    head: bool = True
    """Give the ONNX file the model's head, and so `logits` beside `last_hidden_state`."""
    average_last: PositiveInt | None = None
    """Average the weights of this many of a run's checkpoints: the one that MODEL means, and those before it."""
