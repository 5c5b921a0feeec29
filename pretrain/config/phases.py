"""How sets of values combine: a flag over a file, a phase over its run. Values are JSON, under their field names."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from pretrain.config.given import refusal
from pretrain.config.settings import LENGTHS, RAMP, ROTARY, SCHEDULE, Settings
from pretrain.errors import UserError

Values = dict[str, Any]

OF_A_PHASE = (
    *("data", "data_weights", "data_temperature", "text_column", "encoding", "document_break", "data_format"),
    *("max_seq_length", "objective", "mask_rate", "final_mask_rate", "whole_word_masking", "short_sequence_share"),
    *("global_batch_size", *RAMP, "gradient_accumulation_steps", "micro_batch_size", *SCHEDULE, *ROTARY),
    *("weight_decay", "beta1", "beta2", "epsilon", "max_grad_norm", "max_steps", "epochs", "max_tokens"),
)


def without(values: Mapping[str, Any], *names: str) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def only(values: Mapping[str, Any], *names: str) -> Values:
    return {name: value for name, value in values.items() if name in names}


def overridden(values: Mapping[str, Any], given: Mapping[str, Any]) -> Values:
    """For two partial sets. A value that is given also removes the other ways to say the same thing."""
    return without(values, *_replaced_by(given)) | dict(given)


def updated(values: Mapping[str, Any], given: Mapping[str, Any]) -> Values:
    """The same for a complete set, which stays complete: the other ways are unset, and do not return to a default."""
    replaced = [*_replaced_by(given), *LENGTHS * bool(given.get("phases"))]  # phases have lengths of their own
    return {**values, **_unset(*replaced), **given}


def phases_of(values: Mapping[str, Any]) -> list[Settings]:
    """The checked settings of each phase, from a run's complete values. A run without phases has one."""
    whole = _checked(values)
    phases, inherited = [], {**values, **_unset(*LENGTHS), "phases": []}
    for number, own in enumerate(values["phases"], 1):
        replaced = [
            *RAMP * bool(number > 1 or own.keys() & RAMP),  # the run's ramp is the first phase's
            *["data_weights"] * ("data" in own),
            *["final_mask_rate"] * ("mask_rate" in own),
        ]
        phases.append(_checked(updated(inherited | _unset(*replaced), own), f"phase {number}: "))
        inherited |= only(own, *ROTARY)
    return phases or [whole]


def _replaced_by(given: Mapping[str, Any]) -> list[str]:
    is_set = {name for name, value in given.items() if value not in (None, [])}
    return [name for names in Settings.alternatives if is_set.intersection(names) for name in names]


def _unset(*names: str) -> Values:
    return {name: [] if name == "data_weights" else None for name in names}


def _checked(values: Mapping[str, Any], where: str = "") -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise UserError(f"{where}{refusal(error, '')}") from None
