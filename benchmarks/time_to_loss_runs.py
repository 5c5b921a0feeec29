"""One run of the time-to-loss benchmark: train, save, and score with stock `transformers`."""

import contextlib
import io
import json
import math
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.hf_trainer import HfTrainer, training_arguments
from benchmarks.peer import padded_to_longest
from benchmarks.time_to_loss_records import BASELINES, Run
from pretrain.cli.flags import Usage, given_flags, parse
from pretrain.config.request import Request
from pretrain.config.settings import Settings
from pretrain.data import Batch, TrainingData, load_data, prefetch
from pretrain.model import named_config
from pretrain.parallel import Group
from pretrain.run.supervision.signals import Signals
from pretrain.run.train import train

_PLAIN = ["--config", "classic", "--objective", "mlm", "--dropout", "0", "--learning-rate", "2e-3"]
_SNAPSHOTS = 4  # of a baseline's run
_warm: set[tuple[str, str]] = set()

Saved = list[tuple[Path, dict[str, Any]]]  # models, each with its steps, tokens and seconds


def execute(run: Run, folder: Path, jobs: int) -> dict[str, Any]:
    """Seconds run from a tokenized corpus and a warm process to the saved model, so they include any start."""
    torch.set_num_threads(threads := max(1, len(os.sched_getaffinity(0)) // jobs))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = f"{run.model}-{Path(run.recipe).stem}-{run.steps}-{run.rate or 'own'}-{run.seed}{'-timing' * run.timing}"
    folder = folder / "runs" / name
    data = load_data(parse(Settings, _flags(run, _PLAIN, folder)), Group())
    trainer = _train_baseline if run.recipe in BASELINES else _train_recipe
    if jobs == 1 and (run.recipe, run.model) not in _warm:  # a first use loads libraries and kernels
        _warm.add((run.recipe, run.model))
        shutil.rmtree(folder, ignore_errors=True)
        trainer(replace(run, steps=3, timing=True), data, folder)
    shutil.rmtree(folder, ignore_errors=True)
    saved, rate, step_seconds = trainer(run, data, folder)
    points = [point if run.timing else point | {"loss": score(path, data, run.device)} for path, point in saved]
    hardware = torch.cuda.get_device_name() if run.device == "cuda" else f"CPU, {threads} threads"
    return {"rate": rate, "points": points, "step_seconds": step_seconds, "hardware": hardware}


def _flags(run: Run, recipe: list[str], folder: Path) -> list[str]:
    flags = {
        "model": run.model,
        "document-break": "file",  # full rows, so that the baselines lose no time on padding
        "max-steps": run.steps,
        "eval-every": run.steps,
        "eval-samples": run.batch,
        "global-batch-size": run.batch,
        "max-seq-length": run.length,
        "seed": run.seed,
        "device": run.device,
        "precision": "bf16" if run.device == "cuda" else "fp32",
        "output-dir": folder,
    }
    words = [f"--{name}={value}" for name, value in flags.items()]
    return [*recipe, *words, "--data", *run.data]


def _train_recipe(run: Run, data: TrainingData, folder: Path) -> tuple[Saved, float, float]:
    recipe = _PLAIN if run.recipe == "neighbours" else ["--config", run.recipe]
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        train(Request.of(*given_flags(Settings, _flags(run, recipe, folder), Usage())), Group(), Signals())
    seconds = time.perf_counter() - started
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    shutil.rmtree(folder / "checkpoints")
    point = {"steps": run.steps, "tokens": sum(row["tokens"] for row in rows), "seconds": seconds}
    rate = Request.of({}, str(folder / "config.yaml")).setting("learning_rate")
    return [(folder / "model", point)], rate, float(np.mean([row["seconds"] for row in rows[len(rows) // 2 :]]))


def _stock_model(run: Run, data: TrainingData) -> transformers.PreTrainedModel:
    """Both have the preset's depth, width and heads, and no dropout."""
    preset, tokenizer = named_config(run.model), data.tokenizer
    shape = preset.model_dump(include={"hidden_size", "num_hidden_layers", "num_attention_heads"})
    shape |= {"vocab_size": tokenizer.vocab_size, "pad_token_id": tokenizer.pad_id, "attn_implementation": "sdpa"}
    if run.recipe == "hf-bert":
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return transformers.BertForMaskedLM(
            transformers.BertConfig(**shape, **rates, intermediate_size=preset.intermediate_size)
        )
    ids = dict.fromkeys(["cls_token_id", "bos_token_id"], tokenizer.cls_id)
    ids |= dict.fromkeys(["sep_token_id", "eos_token_id"], tokenizer.sep_id)
    # A gated block of three times the width has a few more weights than BERT's of four times.
    config = transformers.ModernBertConfig(
        **shape, **ids, intermediate_size=3 * preset.hidden_size, sparse_prediction=True
    )
    return transformers.ModernBertForMaskedLM(config)


def _arguments(batch: Batch) -> dict[str, torch.Tensor]:
    return padded_to_longest(batch, len(batch.offsets) - 1)


def _train_baseline(run: Run, data: TrainingData, folder: Path) -> tuple[Saved, float, float]:
    assert run.rate is not None
    started, on_gpu = time.perf_counter(), run.device == "cuda"
    transformers.set_seed(run.seed)
    model = _stock_model(run, data)
    snapshots = 1 if run.timing else _SNAPSHOTS
    stops = {math.ceil(run.steps * number / snapshots) for number in range(1, snapshots + 1)}
    saved: Saved = []
    tokens, ends = [0] * run.steps, []

    def build(step: int) -> dict[str, torch.Tensor]:
        (batch,) = data.batches(step, run.batch, 0, 1, 1)
        tokens[step] = batch.tokens
        return _arguments(batch)

    def after_step(step: int) -> None:
        ends.append(time.perf_counter())
        if step in stops:
            model.save_pretrained(path := folder / f"step-{step}")
            saved.append((path, {"steps": step, "tokens": sum(tokens[:step]), "seconds": ends[-1] - started}))

    arguments = training_arguments(
        folder,
        max_steps=run.steps,
        learning_rate=run.rate,
        warmup_steps=math.ceil(run.steps / 10),
        adam_beta2=0.98,
        adam_epsilon=1e-6,
        weight_decay=0.01,
        optim="adamw_torch_fused",
        seed=run.seed,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        logging_nan_inf_filter=False,  # it would wait for the GPU at every step
    )
    HfTrainer(model, arguments, batches=lambda: prefetch(build, range(run.steps)), after_step=after_step).train()
    return saved, run.rate, float(np.diff([started, *ends])[run.steps // 2 :].mean())


@torch.no_grad()
def score(folder: Path, data: TrainingData, device: str) -> float:
    """The mean loss, in fp32, on the 15% of the held-out tokens that are replaced by [MASK]. Infinite if diverged."""
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder).to(device).eval()
    total, targets = 0.0, 0
    for batch in data.eval_sets["held-out"].batches(0, 1, 32):
        loss = model(**{name: rows.to(device) for name, rows in _arguments(batch).items()}).loss
        total, targets = total + loss.item() * len(batch.labels), targets + len(batch.labels)
    return total / targets if math.isfinite(total) else math.inf
