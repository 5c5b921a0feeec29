"""What the functions return. Where a command prints a JSON object, its keys are the attributes."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Row = dict[str, Any]


class Result(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", use_attribute_docstrings=True)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, as the command prints them."""
        return self.model_dump(mode="json", exclude_unset=True)

    def __repr_args__(self) -> Any:
        return [(name, value) for name, value in super().__repr_args__() if value is not None]


class TrainResult(Result):
    output_dir: Path
    state: Literal["finished", "stopped", "interrupted"]
    step: int
    max_steps: int
    model: Path | None
    """The transformers folder, once the run has finished."""
    loss: float | None
    """On masked words in the last step."""
    eval_loss: float | None
    """On the first held-out set at the latest evaluation, as is the next."""
    eval_accuracy: float | None
    verdict: str
    """That of `pretrain report`."""
    eval_before: dict[str, float | None]
    """The scores of a model from `init_from`, before training."""
    evaluations: list[Row]
    """The rows of metrics.jsonl that have an evaluation."""

    def __repr_args__(self) -> Any:
        return [pair for pair in super().__repr_args__() if pair[0] != "evaluations"]


class PrepareResult(Result):
    output_dir: Path
    files: int
    documents: int
    tokens: int
    vocab_size: int
    duplicates: int
    empty_rows: int


class EvaluateResult(Result):
    model: str
    step: int | None = None
    precision: str

    # With `data`:
    eval_mlm_loss: float | None = None
    eval_mlm_accuracy: float | None = None
    eval_nsp_accuracy: float | None = None
    masked_tokens: int | None = None
    samples: int | None = None
    max_seq_length: int | None = None
    objective: str | None = None
    mask_rate: float | None = None
    whole_word_masking: bool | None = None

    # With `pairs`:
    pair_accuracy: float | None = None
    pairs: int | None = None
    pair_ties: int | None = None
    pseudo_perplexity: dict[str, float | None] | None = None
    pseudo_perplexity_per_word: dict[str, float | None] | None = None
    pair_accuracy_by_file: dict[str, float] | None = None


class FinetuneResult(Result):
    """A score that the task does not have is None. With several seeds, the scores are means."""

    model: str
    step: int | None = None
    task: str
    metric: str

    accuracy: float | None = None
    majority_accuracy: float | None = None
    f1: float | None = None
    macro_f1: float | None = None
    precision: float | None = None
    recall: float | None = None
    matthews: float | None = None
    pearson: float | None = None
    spearman: float | None = None
    rmse: float | None = None
    ndcg_at_10: float | None = None
    mrr_at_10: float | None = None
    recall_at_1: float | None = None
    recall_at_10: float | None = None
    recall_at_100: float | None = None

    by_type: dict[str, Row] | None = None
    by_label: dict[str, Row] | None = None
    dev: dict[str, float | None] | None = None
    std: dict[str, float | None] | None = None
    seeds: list[Row] | None = None
    tuning: list[Row] | None = None

    classes: list[str] | None = None
    labels: list[str] | None = None
    tags: list[str] | None = None
    text_columns: list[str] | None = None
    label_column: str | None = None
    label_columns: list[str] | None = None
    max_seq_length: int
    train_examples: int | None = None
    train_truncated: int | None = None
    dev_examples: int | None = None
    dev_truncated: int | None = None
    test_examples: int
    test_truncated: int
    test_passages: int | None = None
    steps: int
    learning_rate: float | None
    seed: int

    @property
    def score(self) -> float | None:
        """The test's value of `metric`."""
        value: float | None = getattr(self, self.metric)
        return value


class ComparedModel(Result):
    """The first model has no difference and no verdict."""

    model: str
    step: int | None = None
    mean: float
    interval: tuple[float, float]
    difference: float | None = None
    difference_interval: tuple[float, float] | None = None
    verdict: Literal["better", "worse", "unclear"] | None = None
    scores: list[float]
    """Each seed's, as are the learning rates and what was tried for them."""
    learning_rates: list[float | None]
    tuning: list[list[Row]]
    means: dict[str, float]
    """Of all the task's scores."""


class CompareResult(Result):
    version: int
    task: str
    metric: str
    models: list[ComparedModel]
    seeds: list[int]
    train_examples: int | None = None
    dev_examples: int | None = None
    test_examples: int
    plot: Path


class ExportResult(Result):
    model: str
    step: int | None = None
    output_dir: Path
    format: Literal["hf", "onnx"]
    summary: str
    """What was written, and how it was checked."""
