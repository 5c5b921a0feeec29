"""Hugging Face's `Trainer` at its best, on the batches of our run: `python -m benchmarks.peer eager|compiled FLAGS`.

Like a run of ours, it appends a row to metrics.jsonl and writes TensorBoard after each step.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from pretrain.cli.flags import parse
from pretrain.config.settings import Settings
from pretrain.data import Batch, load_data
from pretrain.parallel import Group


def padded_to_longest(batch: Batch, size: int) -> dict[str, torch.Tensor]:
    """The ends of books now and then add a row to `size`. The peer is spared it, and so a recompilation."""
    lengths = np.diff(batch.offsets)
    real = np.arange(lengths.max()) < lengths[:, None]
    labels = np.full(batch.tokens, -100)
    labels[batch.mlm_positions] = batch.mlm_labels
    rows = {"attention_mask": torch.from_numpy(real).long()}
    types = {"token_type_ids": batch.token_type_ids} if len(batch.nsp_labels) else {}
    for name, values in {"input_ids": batch.input_ids, "labels": labels, **types}.items():
        table = np.full(real.shape, -100 if name == "labels" else 0)
        table[real] = values
        rows[name] = torch.from_numpy(table)
    if len(batch.nsp_labels):
        rows["next_sentence_label"] = torch.from_numpy(batch.nsp_labels)
    return {name: values[:size] for name, values in rows.items()} if len(lengths) <= 2 * size else rows


def main(mode: str, flags: list[str]) -> None:
    settings = parse(Settings, flags)
    data = load_data(settings, Group())
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    accumulation, on_gpu = settings.gradient_accumulation_steps or 1, settings.device == "cuda"
    settings.output_dir.mkdir(parents=True, exist_ok=True)

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
            for step in range(settings.max_steps):
                for batch in data.batches(step, settings.global_batch_size, rank, size, accumulation):
                    yield padded_to_longest(batch, settings.global_batch_size // (size * accumulation))

    class Peer(transformers.Trainer):
        def get_train_dataloader(self) -> Any:
            return torch.utils.data.DataLoader(Batches(), batch_size=None, num_workers=int(on_gpu), pin_memory=on_gpu)

    class Rows(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            if rank == 0:
                with (settings.output_dir / "metrics.jsonl").open("a") as file:
                    print(json.dumps({"step": state.global_step, "loss": logs.get("loss")}), file=file)

    config = transformers.AutoConfig.for_model(**json.loads(Path(settings.model).read_text()), sparse_prediction=True)
    task = transformers.AutoModelForMaskedLM if settings.objective == "mlm" else transformers.AutoModelForPreTraining
    model = task.from_config(config, attn_implementation="sdpa")  # of the two, only ModernBERT can predict sparsely
    arguments = transformers.TrainingArguments(
        output_dir=str(settings.output_dir),
        max_steps=settings.max_steps,
        gradient_accumulation_steps=accumulation,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        optim="adamw_torch_fused",
        torch_compile=mode == "compiled",
        use_cpu=not on_gpu,
        bf16=settings.precision == "bf16",
        fp16=settings.precision == "fp16",
        ddp_backend=None if size == 1 else "nccl" if on_gpu else "gloo",
        ddp_find_unused_parameters=False,
        logging_steps=1,
        logging_nan_inf_filter=False,
        report_to="tensorboard",
        save_strategy="no",
        disable_tqdm=True,
    )
    Peer(model, arguments, train_dataset=Batches(), callbacks=[Rows()]).train()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
