"""The shipped recipes as they were up to version 2, whose runs did not store the one that they were given."""

from typing import Any

Values = dict[str, Any]

UNRECORDED = ""  # stands for the name of such a run's recipe

# What each had then where it differs now: at its top level, and then in each phase. None is a value that it lacked.
_NVIDIA = [{"optimizer": "lamb", "lr_schedule": "polynomial"}]
_ADAPT = {
    "new_tokenizer": True,
    "cased": True,
    "objective": "mlm",
    "mask_rate": 0.3,
    "eval_mask_rate": 0.15,
    "sampled_softmax": 512,
    "dropout": 0.0,
    "optimizer": "muon",
    "lr_schedule": "linear",
    "warmup_proportion": 0.02,
    "weight_decay": 0.01,
    "beta1": 0.8,
    "beta2": 0.995,
    "epsilon": 1e-5,
    "max_grad_norm": 1.0,
}
_THEN: dict[str, list[Any]] = {
    "adapt": [_ADAPT],
    "bert-phase1": [{"final_lr_ratio": None}],
    "mosaic-base": [{"final_lr_ratio": None, "eval_mask_rate": None}],
    "nvidia-large-phase1": _NVIDIA,
    "nvidia-large-phase2": _NVIDIA,
    "modernbert-base": [{"weight_decay": None}, *({"weight_decay": each} for each in (0.0125, 0.033333, 0.033333))],
    "ettin-17m": [
        {"global_batch_size": 4608},
        {"global_batch_size": None, "initial_batch_size": 576, "batch_ramp_tokens": 125 * 10**9},
        {"global_batch_size": None},
        {"global_batch_size": None, "weight_decay": 0.2},
    ],
}


def recipe_as_given(stored: tuple[str, Values] | None, name: str, now: Values) -> Values:
    """The values of the recipe `name` for a run that goes on. `stored` is the recipe of its history."""
    if stored and stored[0] == name:
        return stored[1]
    if not stored or stored[0] != UNRECORDED or name not in _THEN:
        return now
    top, *phases = _THEN[name]
    then = [_changed(own, old) for own, old in zip(now.get("phases", ()), phases, strict=True)]
    return _changed(now, top | ({"phases": then} if then else {}))


def _changed(values: Values, old: Values) -> Values:
    return {name: value for name, value in (values | old).items() if value is not None}
