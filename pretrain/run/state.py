"""All that a checkpoint says about a run. A field that is added later needs a default, for older checkpoints."""

import math
from typing import Any

from pydantic import BaseModel, field_validator

from pretrain.config.settings import Plan

VERSION = 2  # 1 had no phases, branches or budgets


class Identity(BaseModel):
    """What a resumed run must find unchanged: fingerprints, and the model's configuration."""

    tokenizer: str
    data: str
    eval_data: list[list[str]]
    phases: list[str] = []  # of what each draws from
    model: dict[str, Any]
    teacher: str | None = None


class CorpusSize(BaseModel):
    tokens: int
    documents: int
    samples: int  # in an epoch


class Branch(BaseModel):
    """Where a run has branched off, which is all that it needs of its parent."""

    step: int
    settings: Plan


class BudgetUse(BaseModel):
    minutes: float
    seconds_spent: float


class RunState(BaseModel):
    version: int = VERSION
    settings: Plan
    identity: Identity
    corpus: CorpusSize
    ranks: int
    warmup_basis: int  # the length that the run was first given: extending it does not warm it up again
    rollback: dict[str, Any] | None = None  # the last request to roll back that the run has carried out
    order_seed: int | None = None  # of the samples and their masks, where it is not --seed
    first_total: int | None = None  # the steps that its phases were first scaled to
    branch: Branch | None = None
    budget: BudgetUse | None = None
    step: int = 0
    total_tokens: int | None = None
    schedule_origin: int = 0  # the applied updates before the schedule that is in force began
    trainer: dict[str, Any] = {}  # `Trainer.progress`
    records: dict[str, Any] | None = None  # where each sink stood, and what the health rules remember
    unfinished_row: dict[str, Any] | None = None  # of a step whose evaluation a signal has cut short
    healthy_step: int | None = None  # the last one whose loss gave no cause for worry
    unusable: str | None = None  # why the model of this step is of no use
    eval_before: dict[str, float | None] | None = None
    eval_loss: float | None = None  # at this step
    best_eval_loss: float | None = None
    regular: bool = True  # saved for another reason than being the best
    permanent: bool = False  # by --keep-every

    @field_validator("unfinished_row")
    @classmethod
    def _with_nan(cls, row: dict[str, Any] | None) -> dict[str, Any] | None:
        """JSON has only null for it."""
        return row and {name: math.nan if value is None else value for name, value in row.items()}

    @field_validator("settings", mode="before")
    @classmethod
    def _of_the_first_release(cls, settings: Any) -> Any:
        return {"conventions": 1} | settings if isinstance(settings, dict) else settings

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | {"version": VERSION, "settings": self.settings.stored()}
