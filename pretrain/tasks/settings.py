"""The flags that finetune and compare share."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from pretrain.config.saved_model import ReadingSettings, as_in_training
from pretrain.config.section import Section
from pretrain.config.settings import flag


class ColumnSettings(Section):
    """Columns of labelled files"""

    text_column: tuple[str, ...] = Field(default=(), max_length=2)
    """The column of the text or the words, or two: of a pair, a question and its context, or a query and its passage.
    Default: by name."""
    label_column: str | None = None
    """The column that holds the class, the score, the labels, the tags, the spans, the answers or the relevance. With
    `none`, a search has no grades. Default: found by name."""
    verdict_column: str | None = None
    """The column that says accept, reject or ignore, or `none`. Rejected and ignored rows are left out.
    Default: `answer`, if it holds these words."""
    no_header: bool = False
    """The files begin with an example, and columns are given by number, from 1."""
    tag_names: tuple[str, ...] = ()
    """What the tags 0, 1, 2... stand for, in files that have numbers for tags."""


class LabelledDataSettings(ColumnSettings, ReadingSettings):
    """Labelled examples"""

    train: Path | None = None
    """The examples to learn from: a table, a CoNLL, SQuAD or fastText file, a labelling tool's export or a folder."""
    dev: Path | None = None
    """Examples that choose the learning rate, and which seed's model is saved."""
    test: Path | None = None
    """The examples to score, with the same columns. Of a BEIR folder, each flag reads the qrels of its name.
    Default: a part of --train, which is held out."""
    task: Literal["classes", "score", "labels", "tags", "answers", "search", "rerank"] | None = None
    """A class, a score or several labels for each text, a tag for each word, an answer in a context for each
    question, a passage for each query, or the order of a retriever's passages. Default: what the file looks like."""
    query_prompt: str | None = None
    """The prefix that an embedder gets before each query, such as "query: ". Default: the model's own."""
    passage_prompt: str | None = None
    """The same before each passage."""
    retriever: str | None = None
    """The embedder whose best passages --task rerank orders. Default: BM25."""
    candidates: int = Field(default=100, ge=2, le=1000)
    """How many of those it orders for each query."""

    @property
    def files(self) -> dict[str, Path]:
        """Those that are given, the one to learn from first."""
        return {name: path.expanduser() for name in ("train", "dev", "test") if (path := getattr(self, name))}

    @property
    def first(self) -> str:
        """The split whose file shows the task, its columns and its labels."""
        return next(iter(self.files))


class TaskSettings(LabelledDataSettings):
    """Fine-tuning"""

    alternatives: ClassVar = (("learning_rate", "learning_rates"),)

    max_seq_length: Annotated[int, Field(ge=8, le=65_536)] | None = None
    """Longer texts are cut, and counted; tagged sentences and questions' contexts are read in windows.
    Default: the model's, up to 512, or for answers 384."""
    epochs: float = Field(default=3.0, ge=0, le=10_000)
    """Passes over the training examples. With 0, a model that ranks or answers is only scored, and needs no --train."""
    global_batch_size: int = Field(default=32, gt=0, le=2**20)
    """Examples in a step, over all ranks and micro-batches."""
    micro_batch_size: PositiveInt | None = None
    """The most examples in a micro-batch. Default: about 4,096 tokens on a CPU, and what fits on a GPU."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. Default: finetune takes it from the task and the model's width, and compare tries a few."""
    learning_rates: tuple[PositiveFloat, ...] = Field(default=(), max_length=100)
    """Try these rates with each seed, and take the best on --dev, or else on a held-out part of --train."""
    metric: str | None = None
    """The score that chooses and compares, such as macro_f1. Default: the task's usual one; with unequal classes,
    matthews for two and macro_f1 for more."""
    warmup_proportion: float = Field(default=0.1, ge=0, le=1)
    """The share of the steps over which the rate rises from 0. It then falls in a straight line."""
    weight_decay: float = as_in_training("weight_decay")
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Default: the model's own."""
    precision: Literal["fp16", "bf16", "fp32"] | None = None
    """Of the matrix products; a CPU scores in fp32. Default: fp16 on GPUs, and bf16 or fp32 on CPUs."""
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
    def dev_chooses(self) -> bool:
        return self.tunes or len(self.all_seeds) > 1

    @property
    def training_flags(self) -> list[str]:
        """Those that were given and that only training uses."""
        in_scoring = {"max_seq_length", "epochs", "micro_batch_size", "metric", "predictions", "precision"}
        own = TaskSettings.model_fields.keys() - LabelledDataSettings.model_fields.keys()
        return [flag(name) for name in sorted(self.model_fields_set & own - in_scoring)]

    def _check_files(self) -> None:
        if getattr(self, name := "train" if self.epochs else "test") is None:
            raise ValueError(f"{flag(name)} is required")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check_files()
        if self.learning_rate and self.learning_rates:
            raise ValueError("give --learning-rate or --learning-rates, not both")
        return self
