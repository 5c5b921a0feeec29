"""What the rules know of a run beside its rows."""

import dataclasses
import json
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from pretrain.errors import UserError
from pretrain.store.files import write_json
from pretrain.store.run_folder import RunFolder

VERSION = 1


@dataclass(frozen=True)
class Facts:
    max_steps: int
    warmup_steps: float = 0.0
    learning_rate: float = 1.0
    usual_learning_rate: float = 1.0  # the default for this model
    start: str = "neighbours"  # --weight-init, or "trained" with --init-from
    mask_rate: float = 0.15
    epochs_per_step: float = 0.0
    unigram_loss: float = 0.0  # of the training text
    eval_sets: tuple[str, ...] = ("held-out",)
    has_eval_data: bool = False  # so the held-out text may be of another kind than the training text
    eval_before: dict[str, float | None] = field(default_factory=dict)
    hosts: tuple[str, ...] = ()
    crowded: bool = False  # more ranks than cores

    def write(self, folder: RunFolder) -> None:
        write_json(folder.health, {"version": VERSION, **dataclasses.asdict(self)})

    @classmethod
    def read(cls, folder: RunFolder) -> "Facts | None":
        """None before the run has written them."""
        path = folder.health
        if not path.is_file():
            return None
        try:
            values = json.loads(path.read_bytes())
            if values["version"] > VERSION:
                raise UserError(f"{path} was written by a newer release of pretrain")
            return TypeAdapter(cls).validate_python(values)
        except (ValueError, TypeError, KeyError, RecursionError):
            raise UserError(f"{path} is damaged: delete it") from None
