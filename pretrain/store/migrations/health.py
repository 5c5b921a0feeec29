"""The migration of a run's health.json."""

from collections.abc import Callable
from typing import Any

Record = dict[str, Any]

HEALTH_VERSION = 2


def migrate_health(facts: Record, phases: Callable[[], list[Record]]) -> Record:
    """`phases` gives each phase's `steps`, `samples`, `ramp`, `data` and `max_seq_length`, or nothing if they are lost.

    Version 1 had the epochs of one whole batch of the first phase. So it tells the size of that phase's text, roughly
    also at another sequence length, and nothing of other text.
    """
    if facts["version"] > 1 or not (per_step := facts.get("epochs_per_step")):
        return facts
    flat = {"initial": 1, "final": 1, "steps": 0}
    planned = phases() or [{"steps": facts["max_steps"], "samples": 0, "ramp": flat, "data": [], "max_seq_length": 1}]
    first, found, step, epochs = planned[0], [], 0, 0.0
    tokens = first["ramp"]["final"] / per_step * first["max_seq_length"]
    for phase in planned:
        size = tokens / phase["max_seq_length"] if set(phase["data"]) == set(first["data"]) else None
        found.append({"first_step": step, "ramp": phase["ramp"], "samples_per_epoch": size, "epochs_before": epochs})
        step, epochs = step + phase["steps"], epochs + (phase["samples"] / size if size else 0)
    return facts | {"phases": found}
