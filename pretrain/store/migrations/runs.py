"""Migrations of a run's files: config.yaml, checkpoint.json, status.json and the rows of metrics.jsonl.

A migration writes out what its release did as ordinary values, so no default of today reaches a stored run. A new
setting therefore raises `RUN_VERSION`, and needs a migration that gives it the value of the old behaviour.
"""

from collections.abc import Callable
from typing import Any

from pretrain.errors import UserError
from pretrain.store.migrations.recipes import UNRECORDED

Record = dict[str, Any]

RUN_VERSION = 3  # of config.yaml and checkpoint.json


def migrate_config(values: Record, name: str) -> Record:
    """The values of a --config file, without its version. A file that a user wrote has none, and stays as it is."""
    values = dict(values)
    # The recipe in a model card of version 2 has no version, but it does have this setting.
    if (version := values.pop("format_version", None) or ("2" if "conventions" in values else None)) is None:
        return values
    if version not in map(str, range(1, RUN_VERSION + 1)):
        raise UserError(f"{name} has format_version {version}: it needs a newer release of pretrain")
    for migrate in _CONFIGS[int(version) - 1 :]:
        values = migrate(values)
    return values


def migrate_checkpoint(record: Record, name: str) -> Record:
    if record["version"] > RUN_VERSION:
        raise UserError(f"{name} has format version {record['version']}: it needs a newer release of pretrain")
    for migrate in _CHECKPOINTS[record["version"] - 1 :]:
        record = migrate(record)
    return record | {"version": RUN_VERSION}


def migrate_status(status: Record, has_checkpoints_folder: bool, was_saving: bool) -> Record:
    """The first release did not say whether it had saved. It did whenever it stopped, and made the folder then."""
    has_stopped = status["state"] in ("finished", "stopped", "interrupted") and bool(status.get("step"))
    return {"has_saved": has_stopped or (has_checkpoints_folder and not was_saving)} | status


def migrate_row(row: Record, tokens_before: float) -> Record:
    """The first release's rows have no running total."""
    return row if "total_tokens" in row else row | {"total_tokens": tokens_before + row["tokens"]}


_ADDED_IN_2: Record = {
    **dict.fromkeys(["data_format", "tokenizer_type", "data_temperature", "final_mask_rate", "branch_from"]),
    **dict.fromkeys(["teacher", "teacher_weight", "teacher_hidden_weight", "generator_width", "head_steps"]),
    **dict.fromkeys(["max_positions", "global_rope_theta", "local_rope_theta", "max_tokens", "budget_minutes"]),
    **dict.fromkeys(["initial_batch_size", "batch_ramp_steps", "batch_ramp_tokens"]),
    **dict.fromkeys(["warmup_tokens", "decay_proportion"]),
    **dict.fromkeys(["no_header", "keep_whitespace", "resize", "new_tokenizer", "share_gpus"], False),
    **{name: [] for name in ("phases", "earlier_lengths", "eval_pairs", "report_to")},
    "decay_shape": "linear",
    "final_lr_ratio": 0.0,
    "sampled_softmax": 0,
    "conventions": 1,
}


def _settings_1_to_2(settings: Record) -> Record:
    return _ADDED_IN_2 | settings


def _settings_2_to_3(settings: Record) -> Record:
    """`conventions` 1 stood for the behaviour of the first release, and a null for a default that was in the code."""
    settings = _ADDED_IN_2 | {"conventions": 2} | settings  # the recipe in a model card leaves out what is unset
    is_first = str(settings.pop("conventions")) == "1"
    meant: Record = {"decay_proportion": 0.2, "teacher_weight": 0.8, "head_steps": 0 if is_first else 200}
    if is_first:
        meant |= {"data_format": "text"}  # whatever had no table's suffix
    settings |= {name: value for name, value in meant.items() if settings.get(name) is None}
    meant_in_a_phase = {"decay_proportion": 0.2, "learning_rate": 0.0}
    if phases := settings.get("phases"):
        settings["phases"] = [
            {name: meant_in_a_phase.get(name) if value is None else value for name, value in phase.items()}
            for phase in phases
        ]
    settings |= {"leave_out_splits": False, "leave_out_markup": False, "leave_out_passages": False}
    settings |= {"whole_special_tokens": False, "rational_muon": False}
    return settings | {"interleave_sources": not is_first, "new_sample_order": not is_first}


def _config_2_to_3(values: Record) -> Record:
    if str(values.get("conventions")) == "1" and values.get("init_from"):
        values = values | {"model": None}  # it had no effect
    # The model decided these two. Left out, they keep the checkpoint's values on a resume.
    open_values = [name for name in ("generator_width", "teacher_hidden_weight") if values.get(name) is None]
    return {name: value for name, value in _settings_2_to_3(values).items() if name not in open_values}


def _plan_2_to_3(settings: Record) -> Record:
    """A checkpoint had the sum of its phases as `max_steps`. In a config.yaml, that is the user's and scales them."""
    return _settings_2_to_3(settings) | ({"max_steps": None} if settings["phases"] else {})


def _checkpoint_1_to_2(record: Record) -> Record:
    settings = record["settings"]
    return record | {
        "settings": _settings_1_to_2(settings),
        "identity": record["identity"] | {"phases": [], "teacher": None},
        # It did not count tokens, and its samples were as good as full.
        "total_tokens": record["step"] * settings["global_batch_size"] * settings["max_seq_length"],
        "schedule_origin": 0,
        **dict.fromkeys(["order_seed", "first_total", "branch", "budget", "healthy_step", "unusable"]),
    }


def _checkpoint_2_to_3(record: Record) -> Record:
    """The state had one set of fields. Now the plan and each observer have their own."""
    old, model, logs = record["settings"], record["identity"]["model"], record["records"] or {}
    settings, branch = _plan_2_to_3(old), record["branch"]
    if old["objective"] == "rtd" and model["hidden_size"] >= 64:
        settings["generator_width"] = old["generator_width"] or -(-model["hidden_size"] // 256) * 64
    if old["teacher"] and old["teacher_hidden_weight"] is None:  # a teacher of hidden states adds a projection
        settings["teacher_hidden_weight"] = 10.0 if "objective.safetensors" in record["files"] else 0.0
    history = {
        "order_seed": old["seed"] if record["order_seed"] is None else record["order_seed"],
        "warmup_basis": record["warmup_basis"],
        "first_total": record["first_total"] or old["max_steps"],
        "recipe": [UNRECORDED, {}],
        "lineage": None,
        "rollback": record["rollback"],
        "branch": branch and {"step": branch["step"], "settings": _plan_2_to_3(branch["settings"])},
    }
    observers = {
        "evaluation": {
            "before": record["eval_before"],
            "loss": record["eval_loss"],
            "unfinished_row": record["unfinished_row"],
        },
        "checkpoints": {name: record[name] for name in ("best_eval_loss", "regular", "permanent")},
        "health": {
            "monitor": logs.get("health", {}),
            "healthy_step": record["healthy_step"] or 0,
            "unusable": record["unusable"],
        },
        "tensorboard": {name: logs[name] for name in ("events_file", "events") if name in logs},
        "budget": record["budget"] or {},
    }
    kept = ("ranks", "step", "total_tokens", "schedule_origin", "trainer", "files")
    return {name: record[name] for name in kept} | {
        "settings": settings,
        "identity": record["identity"] | {"readers": old["conventions"], "corpora": None},
        "corpus": record["corpus"] | {"cleaned": {}},
        "history": history,
        "observers": observers,
    }


# From version 1 to 2, from 2 to 3, and so on.
_CONFIGS: list[Callable[[Record], Record]] = [_settings_1_to_2, _config_2_to_3]
_CHECKPOINTS: list[Callable[[Record], Record]] = [_checkpoint_1_to_2, _checkpoint_2_to_3]
