"""Whether a command continues the run in its folder, and from which checkpoint."""

import logging
from pathlib import Path
from typing import Any

from pretrain.config.settings import Settings, flag
from pretrain.errors import UserError
from pretrain.run import history
from pretrain.run.checkpoint import Checkpoint
from pretrain.run.folder import RunFolder

log = logging.getLogger(__name__)

# These decide what a step's number means, or what the saved tensors are.
_FIXED = (
    "init_from",
    "extend_vocab",
    "weight_init",
    "seed",
    "objective",
    "max_seq_length",
    "mask_rate",
    "eval_mask_rate",
    "whole_word_masking",
    "short_sequence_share",
    "global_batch_size",
    "optimizer",
)
# These change only on purpose, with --resume-from: rolling back and changing nothing would repeat a spike exactly.
_TUNABLE = (
    "learning_rate",
    "lr_schedule",
    "lr_power",
    "warmup_steps",
    "weight_decay",
    "beta1",
    "beta2",
    "epsilon",
    "bias_correction",
    "max_grad_norm",
    "dropout",
)
_DATA = (
    "data",
    "eval_data",
    "data_weights",
    "held_out_share",
    "document_break",
    "text_column",
    "deduplicate",
    "encoding",
)


def find(folder: RunFolder, settings: Settings) -> Checkpoint | None:
    """The checkpoint to continue from. Changes nothing on the disk."""
    folder.read_status()
    latest = history.newest(folder)
    if settings.resume_from is None:
        if latest is None:
            folder.refuse_to_overwrite()
        return latest
    # A requeued job repeats its command, and must not lose its progress by rolling back a second time.
    if latest is not None and latest.record["rollback"] == rollback_of(settings):
        log.info("This run has already rolled back to step %d with these settings", settings.resume_from)
        return latest
    return history.at(folder, settings.resume_from)


def rollback_of(given: Settings) -> dict[str, Any] | None:
    """What identifies a request to roll back, from the settings as the user gave them."""
    names = {"resume_from", "warmup_proportion", "precision", *_TUNABLE}
    return given.model_dump(mode="json", include=names) if given.resume_from else None


def check_settings(checkpoint: Checkpoint, settings: Settings) -> None:
    """What can be refused before any data is read."""
    source = checkpoint.record["settings"]["init_from"]
    if settings.init_from and str(Path(settings.init_from).expanduser().absolute()) == source:  # since deleted
        settings = settings.model_copy(update={"init_from": source})
    _refuse_changes(checkpoint, settings, _FIXED)


def check_contents(checkpoint: Checkpoint, settings: Settings, identity: dict[str, Any]) -> None:
    """`settings` are resolved, and `identity` holds the fingerprints of tokenizer and data, and the model's shape."""
    before = checkpoint.record["identity"]
    if identity["tokenizer"] != before["tokenizer"]:
        if changed := _changes(checkpoint, settings, ("tokenizer", "vocab_size", "cased")):
            raise _refusal(settings, f"another tokenizer ({'; '.join(changed)})")
        if settings.tokenizer:
            raise _refusal(settings, f"another tokenizer than --tokenizer {settings.tokenizer} now holds")
    if any(identity[name] != before[name] for name in ("data", "eval_data", "tokenizer")):
        changed = _changes(checkpoint, settings, _DATA) or ["the files of --data or --eval-data have changed"]
        raise _refusal(settings, f"other data ({'; '.join(changed)})")
    for name, value in before["model"].items():
        if identity["model"][name] != value and "dropout" not in name:
            raise _refusal(settings, f"another --model ({name} {value}, not {identity['model'][name]})")
    if settings.resume_from is None:
        hint = f"to change it from here on, add --resume-from {checkpoint.step}"
        _refuse_changes(checkpoint, settings, _TUNABLE, hint)
        if identity["model"] != before["model"]:
            raise _refusal(settings, "another dropout in its --model", hint)
    if (settings.max_steps or 0) < checkpoint.step:
        raise UserError(f"--max-steps {settings.max_steps} is before step {checkpoint.step}, which the run has reached")
    for change in _changes(checkpoint, settings, (*_TUNABLE, "precision", "engine")):
        log.warning("the run so far had %s", change)


def _changes(checkpoint: Checkpoint, settings: Settings, names: tuple[str, ...]) -> list[str]:
    def shown(value: Any) -> str:
        return "unset" if value in (None, []) else " ".join(map(str, value)) if isinstance(value, list) else str(value)

    # A setting that is newer than the checkpoint had its default then.
    before, now = Settings().model_dump(mode="json") | checkpoint.record["settings"], settings.model_dump(mode="json")
    return [
        f"{flag(name)} {shown(before[name])}, not {shown(now[name])}" for name in names if before[name] != now[name]
    ]


def _refuse_changes(checkpoint: Checkpoint, settings: Settings, names: tuple[str, ...], hint: str = "") -> None:
    if changed := _changes(checkpoint, settings, names):
        raise _refusal(
            settings,
            "; ".join(changed).replace("--warmup-steps", "a warmup (--warmup-steps or --warmup-proportion) of"),
            hint,
        )


def _refusal(settings: Settings, what: str, hint: str = "") -> UserError:
    hint = hint or f"to continue it, use --config {RunFolder(settings.output_dir).config}"
    return UserError(
        f"{settings.output_dir} holds a run with {what}: {hint}; for a new run, choose another --output-dir"
    )
