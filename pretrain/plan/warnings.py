"""Settings that a plan holds and that will do nothing. A recipe or a stored run may hold them, so none is refused."""

import logging
from collections.abc import Callable

from pretrain.config.settings import Settings, flag
from pretrain.plan.timeline import Timeline
from pretrain.run.state import RunState

log = logging.getLogger(__name__)

# Each setting, when it counts, and those words.
_NEEDS: dict[str, tuple[Callable[[Settings], bool], str]] = {
    "lr_power": (lambda s: s.lr_schedule == "polynomial", "without --lr-schedule polynomial"),
    "decay_proportion": (lambda s: s.lr_schedule == "wsd", "without --lr-schedule wsd"),
    "decay_shape": (lambda s: s.lr_schedule == "wsd", "without --lr-schedule wsd"),
    "final_lr_ratio": (lambda s: s.lr_schedule != "constant", "on a constant rate"),
    "loss_scale": (lambda s: s.precision == "fp16", "without --precision fp16"),
    "allreduce_16_bit": (lambda s: s.precision != "fp32" or not s.allreduce_16_bit, "in fp32"),
    "activation_checkpointing": (lambda s: s.engine == "torch", "with --engine onnxruntime"),
    "data_temperature": (lambda s: len(s.data) > 1, "on a single --data argument"),
}


def warn_of_idle_settings(timeline: Timeline, earlier: RunState | None) -> None:
    plan, phases = timeline.plan, [each.settings for each in timeline.phases]
    for name, (counts, when) in _NEEDS.items():
        holders = [each for each in phases if getattr(each, name) != Settings.model_fields[name].default]
        if holders and not any(map(counts, holders)):
            log.warning("%s has no effect %s", flag(name), when)
    if plan.warmup_steps > plan.max_steps:
        log.warning(
            "the warmup is longer than the run (%g steps of %d), so the rate never reaches its peak",
            plan.warmup_steps,
            plan.max_steps,
        )
    if (plan.stop_at_step or 0) > plan.max_steps:
        log.warning("--stop-at-step has no effect beyond the run's %d steps", plan.max_steps)
    if (
        earlier
        and (earlier.settings.precision, plan.precision) == ("fp16", "fp16")
        and earlier.settings.loss_scale != plan.loss_scale
    ):
        log.warning("--loss-scale has no effect on a resumed run, which goes on with the scale that it had reached")
