"""The `finetune` command."""

from pathlib import Path
from typing import Any

from pretrain.cli.call import Model, Result, Row, call, from_keywords
from pretrain.cli.flags import Usage, parse
from pretrain.cli.process import show_json
from pretrain.config.saved_model import OneModelSettings
from pretrain.parallel import Group
from pretrain.tasks.settings import TaskSettings

USAGE = Usage(
    "finetune",
    positional="model",
    common="train dev test task text_column label_column epochs learning_rate global_batch_size seeds predictions "
    "output_dir",
)


class FinetuneSettings(TaskSettings, OneModelSettings):
    """Train a model on labelled examples, and print its scores on others as one JSON object."""

    output_dir: Path | None = None
    """Save the model in this new or empty folder, for stock transformers or sentence-transformers."""


class FinetuneResult(Result):
    """A score that the task does not have is None. With several seeds, the scores are means."""

    model: str
    step: int | None = None
    task: str
    metric: str

    accuracy: float | None = None
    majority_accuracy: float | None = None
    f1: float | None = None
    exact_match: float | None = None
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
    whole_test: dict[str, float | None] | None = None
    """The scores with the `test_seen` examples too, where there are any."""
    dev: dict[str, float | None] | None = None
    std: dict[str, float | None] | None = None
    seeds: list[Row] | None = None
    tuning: list[Row] | None = None

    classes: list[str] | None = None
    positive_class: str | None = None
    """The one of two classes that `f1` is of."""
    labels: list[str] | None = None
    tags: list[str] | None = None
    text_columns: list[str] | None = None
    label_column: str | None = None
    label_columns: list[str] | None = None
    max_seq_length: int
    max_answer_length: int | None = None
    train_examples: int | None = None
    train_truncated: int | None = None
    train_unaligned: int | None = None
    """The spans in the file that do not fit its words, or the answers that their contexts lack."""
    dev_examples: int | None = None
    dev_seen: int | None = None
    dev_truncated: int | None = None
    dev_unaligned: int | None = None
    test_examples: int
    test_seen: int
    """Those that are copies of training examples. The scores leave them out, unless there are no others."""
    test_truncated: int
    test_unaligned: int | None = None
    test_passages: int | None = None
    ranked_by: str | None = None
    retriever_scores: dict[str, float | None] | None = None
    """Those of the order that a reranker was given."""
    steps: int
    learning_rate: float | None
    seed: int

    @property
    def score(self) -> float | None:
        """The test's value of `metric`."""
        value: float | None = getattr(self, self.metric)
        return value


def finetune(model: Model, **settings: Any) -> FinetuneResult:
    """Train a model on the labelled file `train`, and score it on `test` or a held-out part.

    See `pretrain finetune --help`.
    """
    given = from_keywords(FinetuneSettings, settings | {"model": model})
    with call() as group:
        return FinetuneResult(**_run(given, group))


def main(argv: list[str], group: Group) -> int:
    show_json(_run(parse(FinetuneSettings, argv, USAGE), group), group)
    return 0


def _run(settings: FinetuneSettings, group: Group) -> dict[str, Any]:
    from pretrain.commands.finetune.seeds import finetune_each_seed

    return finetune_each_seed(settings, group)
