"""How flags meet the phases and lengths of a --config file."""

import logging
from pathlib import Path
from typing import Any

from pretrain.config.settings import LENGTHS, ROTARY, flag, overridden
from pretrain.config.yaml_files import recipes

log = logging.getLogger(__name__)


def under_flags(values: dict[str, Any], given: dict[str, Any], source: str) -> dict[str, Any]:
    """The file's values. A flag overrides a shipped recipe in every phase; in a user's file, a phase's own stand."""
    if given.keys() & LENGTHS:
        values = {name: value for name, value in values.items() if name != "earlier_lengths"}
    phases = values.get("phases")
    if not (isinstance(phases, list) and all(isinstance(each, dict) for each in phases)):
        return values
    flags = {name: value for name, value in given.items() if name not in LENGTHS}
    if source in recipes() and not Path(source).is_file():
        is_other_model = "init_from" in given or not str(given.get("model", "modern-")).startswith("modern-")
        if is_other_model and any(phase.keys() & ROTARY for phase in phases):
            log.info("The rotary bases of %s are for its own model, so they are left out", source)
            phases = [{name: value for name, value in phase.items() if name not in ROTARY} for phase in phases]
        return values | {"phases": [_overridden_phase(values, phase, flags) for phase in phases]}
    for name in flags:
        if numbers := [str(number) for number, phase in enumerate(phases, 1) if name in phase]:
            log.info("%s leaves alone the phases that have their own value: %s", flag(name), ", ".join(numbers))
    return values


def _overridden_phase(values: dict[str, Any], phase: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in overridden(phase, flags).items() if name not in flags}
    # A phase that states part of a schedule begins one, and must go on doing so.
    kept |= {name: flags[name] for name in ("lr_schedule", "learning_rate") if name in phase and name in flags}
    size = str(flags.get("global_batch_size", ""))
    if size.isdigit() and "initial_batch_size" in kept:  # a ramp keeps its proportions
        share = int(kept["initial_batch_size"]) / int((values | phase)["global_batch_size"])
        kept["initial_batch_size"] = max(1, round(share * int(size)))
    return kept
