"""The quality benchmark's rival: Hugging Face's `Trainer` with `run_mlm.py`'s settings, for a number of seconds."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.hf_trainer import HfTrainer, training_arguments
from pretrain.config.data import DataSettings
from pretrain.data import load_data
from pretrain.model import named_config
from pretrain.parallel import Group

_BATCH, _LENGTH, _HELD_OUT = 32, 128, 256


def train_rival(text: Path, published: str | None, seconds: float, rates: Sequence[float], folder: Path) -> None:
    """Each rate gets all the seconds, and the lowest held-out loss is kept. Tokenizing is not counted."""
    settings = DataSettings(data=(str(text),), tokenizer=published, objective="mlm", max_seq_length=_LENGTH)
    data = load_data(settings, Group())
    (folder / "tokenizer").mkdir(parents=True, exist_ok=True)
    data.tokenizer.save(folder / "tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(published or folder / "tokenizer")
    ids, _ = data.text(data.samples_per_epoch)
    rows = ids[: len(ids) - len(ids) % _LENGTH].reshape(-1, _LENGTH)  # texts joined and cut, as that script does
    results = {}
    for rate in rates:
        transformers.set_seed(0)
        if published:
            model = transformers.AutoModelForMaskedLM.from_pretrained(published)
        else:
            shape = {"hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"}
            config = transformers.BertConfig(
                **named_config("tiny").model_dump(include=shape), vocab_size=len(tokenizer)
            )
            model = transformers.BertForMaskedLM(config)
        results[rate] = _train(model, tokenizer, rows, seconds, rate, folder)
        print(f"Trainer at {rate:g}: {results[rate]}", file=sys.stderr)
        if min(results, key=lambda each: np.nan_to_num(results[each]["loss"], nan=np.inf)) == rate:
            model.save_pretrained(folder / "best")
            tokenizer.save_pretrained(folder / "best")
    (folder / "rates.json").write_text(json.dumps(results))
    (folder / "best").rename(folder / "model")


def _train(model: Any, tokenizer: Any, rows: Any, seconds: float, rate: float, folder: Path) -> dict[str, float]:
    arguments = training_arguments(
        folder,
        max_steps=10**9,
        learning_rate=rate,
        per_device_train_batch_size=_BATCH,
        bf16=torch.cuda.is_available(),
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    started = time.perf_counter()

    def left() -> float:
        return max(0.0, 1 - (time.perf_counter() - started) / seconds)

    trainer = HfTrainer(
        model,
        arguments,
        rate_factor=left,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer),
        train_dataset=[{"input_ids": row} for row in rows[_HELD_OUT:]],
        eval_dataset=[{"input_ids": row} for row in rows[:_HELD_OUT]],
    )
    trainer.train()
    transformers.set_seed(0)  # the same masks for every rate
    return {"steps": trainer.state.global_step, "loss": trainer.evaluate()["eval_loss"]}
