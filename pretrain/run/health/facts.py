"""What the rules know of a run beside its rows."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from pretrain.config.phases import phases_of, updated
from pretrain.config.request import Request
from pretrain.config.settings import Settings
from pretrain.errors import UserError
from pretrain.plan.batch_ramp import BatchRamp
from pretrain.store.files import write_json
from pretrain.store.migrations.health import HEALTH_VERSION, migrate_health
from pretrain.store.run_folder import RunFolder


@dataclass(frozen=True)
class PhaseFacts:
    first_step: int
    ramp: BatchRamp
    samples_per_epoch: float | None
    epochs_before: float  # that earlier phases have made over this one's text

    def epochs(self, step: int) -> float | None:
        if not self.samples_per_epoch:
            return None
        return self.epochs_before + self.ramp.samples(step - self.first_step) / self.samples_per_epoch


@dataclass(frozen=True)
class Facts:
    max_steps: int
    warmup_steps: float = 0.0
    learning_rate: float = 1.0
    usual_learning_rate: float = 1.0  # the default for this model
    start: str = "neighbours"  # --weight-init, or "trained" with --init-from
    mask_rate: float = 0.15
    phases: tuple[PhaseFacts, ...] = ()
    overlap: float = 0.0  # the share of the words that repeat half or more of the one before
    unigram_loss: float = 0.0  # of the training text
    eval_sets: tuple[str, ...] = ("held-out",)
    has_eval_data: bool = False  # so the held-out text may be of another kind than the training text
    eval_before: dict[str, float | None] = field(default_factory=dict)
    hosts: tuple[str, ...] = ()
    crowded: bool = False  # more ranks than cores

    def epochs(self, step: int) -> float | None:
        """How often the run has passed over the text of this step's phase, if that is known. Steps count from 1."""
        return next((each.epochs(step) for each in reversed(self.phases) if each.first_step < step), None)

    def write(self, folder: RunFolder) -> None:
        write_json(folder.health, {"version": HEALTH_VERSION, **dataclasses.asdict(self)})

    @classmethod
    def read(cls, folder: RunFolder) -> "Facts | None":
        """None before the run has written them."""
        path = folder.health
        if not path.is_file():
            return None
        try:
            values = json.loads(path.read_bytes())
            if values["version"] > HEALTH_VERSION:
                raise UserError(f"{path} was written by a newer release of pretrain")
            return TypeAdapter(cls).validate_python(migrate_health(values, lambda: _planned_phases(folder)))
        except (ValueError, TypeError, KeyError, RecursionError):
            raise UserError(f"{path} is damaged: delete it") from None


def _planned_phases(folder: RunFolder) -> list[dict[str, Any]]:
    try:
        given = Request.of({}, str(folder.config.absolute())).file.values
        phases = phases_of(updated(Settings.model_construct().model_dump(mode="json"), given))
    except (UserError, OSError):  # a copy of a run may lack the file
        return []
    found = []
    for phase in phases:
        ramp, steps = BatchRamp.of(phase, phase.batch_ramp_steps), phase.max_steps or 0
        lengths = {"steps": steps, "samples": ramp.samples(steps), "ramp": dataclasses.asdict(ramp)}
        found.append(lengths | phase.model_dump(include={"data", "max_seq_length"}))
    return found
