"""Settings that were left open, settled from the model, the data and the hardware."""

import math
from pathlib import Path
from typing import Any

import torch

from pretrain.config.settings import Settings
from pretrain.model import ModelConfig
from pretrain.parallel import Group

_STEPS = 400
_WARMUP = 0.1


def with_absolute_paths(settings: Settings) -> Settings:
    """So that the stored settings mean the same from any folder. Hub names and presets stay as they are."""

    def absolute(name: str) -> str:
        path = Path(name).expanduser()
        is_pattern = not name.startswith("hf:") and any(character in name for character in "*?[")
        return str(path.absolute()) if path.exists() or is_pattern else name

    changes: dict[str, Any] = {"output_dir": settings.output_dir.expanduser().absolute()}
    changes |= {name: tuple(map(absolute, getattr(settings, name))) for name in ("data", "eval_data")}
    changes |= {name: absolute(value) for name in ("tokenizer", "init_from") if (value := getattr(settings, name))}
    if settings.model and not settings.model.replace("-", "").isalpha():
        changes["model"] = absolute(settings.model)
    return settings.model_copy(update=changes)


def resolve(settings: Settings, config: ModelConfig, samples_per_epoch: int, warmup_basis: int | None) -> Settings:
    """`warmup_basis` is the length that a resumed run was first given: extending it does not warm it up again."""
    max_steps = settings.max_steps or _STEPS
    if settings.epochs:
        max_steps = math.ceil(settings.epochs * samples_per_epoch / settings.global_batch_size)
    proportion = _WARMUP if settings.warmup_proportion is None else settings.warmup_proportion
    narrowest, power = (3e-3, 1.0) if settings.optimizer == "muon" else (2e-3, 1.285)
    rate = narrowest * (128 / max(128, config.hidden_size)) ** power / (4 if settings.init_from else 1)
    open_settings = {
        "model": None if settings.init_from else "tiny",
        "learning_rate": float(f"{rate:.2g}"),
        "warmup_steps": round(proportion * (warmup_basis or max_steps), 6),
        "precision": "fp32" if settings.engine == "onnxruntime" else "fp16",
        "eval_every": max(100, max_steps // 20),
    }
    chosen = {name: value for name, value in open_settings.items() if getattr(settings, name) is None}
    return settings.model_copy(update=chosen | {"max_steps": max_steps, "epochs": None, "warmup_proportion": None})


def micro_batches(settings: Settings, config: ModelConfig, device: torch.device, group: Group) -> int:
    """Collective. How many micro-batches each rank has in a step."""
    if settings.gradient_accumulation_steps:
        return settings.gradient_accumulation_steps
    size = settings.micro_batch_size or max(
        1, min(group.gather(_tokens_that_fit(settings, config, device))) // settings.max_seq_length
    )
    return math.ceil(math.ceil(settings.global_batch_size / group.size) / size)


def _tokens_that_fit(settings: Settings, config: ModelConfig, device: torch.device) -> int:
    if device.type == "cpu":
        return 4096 if config.hidden_size <= 256 else 2048  # more is no faster
    # A cautious guess at bytes: 20 a parameter, and 48 for each token, layer and channel in 16 bits.
    layers, width = config.num_hidden_layers, config.hidden_size
    parameters = width * (config.vocab_size + layers * (4 * width + 2 * config.intermediate_size))
    room = 0.7 * torch.cuda.get_device_properties(device).total_memory - 20 * parameters - 2**30
    return min(65536, int(room / (layers * width * (96 if settings.precision == "fp32" else 48))))
