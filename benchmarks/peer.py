"""Hugging Face's `Trainer` at its best, on the batches of our run: `python -m benchmarks.peer MODE FLAGS`.

The modes `eager` and `compiled` train the stock model. `sparse` is what an expert would write: the stock encoder,
compiled, with the vocabulary projected at masked positions only. `flex` is the same with FlexAttention, which skips
what ModernBERT's local layers do not see.

Like a run of ours, it appends a row to metrics.jsonl and writes TensorBoard after each step.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from benchmarks.hf_trainer import HfTrainer, training_arguments
from pretrain.cli.flags import parse
from pretrain.config.settings import Settings
from pretrain.data import Batch, load_data
from pretrain.parallel import Group


def padded_to_longest(batch: Batch, size: int) -> dict[str, torch.Tensor]:
    """A document's end can add a row beyond `size`. That row is dropped, as it would cause a recompilation."""
    lengths = np.diff(batch.offsets)
    real = np.arange(lengths.max()) < lengths[:, None]
    labels = np.full(batch.tokens, -100)
    labels[batch.targets] = batch.labels
    rows = {"attention_mask": torch.from_numpy(real).long()}
    types = {"token_type_ids": batch.token_type_ids} if len(batch.pair_labels) else {}
    for name, values in {"input_ids": batch.input_ids, "labels": labels, **types}.items():
        table = np.full(real.shape, -100 if name == "labels" else 0)
        table[real] = values
        rows[name] = torch.from_numpy(table)
    if len(batch.pair_labels):
        rows["next_sentence_label"] = torch.from_numpy(batch.pair_labels)
    return {name: values[:size] for name, values in rows.items()} if len(lengths) <= 2 * size else rows


def with_targets(rows: dict[str, Tensor], room: int, masked: bool) -> dict[str, Tensor]:
    """Exactly `room` targets, found by the loader, so that the compiled step has one shape and never waits."""
    labels = rows["labels"].flatten()
    targets = (labels != -100).nonzero()[:room, 0]
    spare = (0, room - len(targets))
    rows = rows | {"targets": F.pad(targets, spare), "labels": F.pad(labels[targets], spare, value=-100)}
    return {name: values for name, values in rows.items() if masked or name != "attention_mask"}


class SparseHead(torch.nn.Module):
    """A stock model, whose own head is given the masked positions only."""

    def __init__(self, stock: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.stock = stock

    def forward(
        self,
        input_ids: Tensor,
        targets: Tensor,
        labels: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
    ) -> dict[str, Tensor]:
        stock, types = self.stock, {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        out = stock.base_model(input_ids=input_ids, attention_mask=attention_mask, **types)
        hidden = out.last_hidden_state.flatten(0, 1).index_select(0, targets)
        logits = stock.cls.predictions(hidden) if hasattr(stock, "cls") else stock.decoder(stock.head(hidden))
        loss = F.cross_entropy(logits, labels)
        if next_sentence_label is not None:
            loss = loss + F.cross_entropy(stock.cls.seq_relationship(out.pooler_output), next_sentence_label)
        return {"loss": loss}


def main(mode: str, flags: list[str]) -> None:
    settings = parse(Settings, flags)
    data = load_data(settings, Group())
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    accumulation, on_gpu = settings.gradient_accumulation_steps or 1, settings.device == "cuda"
    settings.output_dir.mkdir(parents=True, exist_ok=True)

    def padded(steps: int) -> Iterator[dict[str, Tensor]]:
        for step in range(steps):
            for batch in data.batches(step, settings.global_batch_size, rank, size, accumulation):
                yield padded_to_longest(batch, settings.global_batch_size // (size * accumulation))

    # Where rows are almost full, the expert gets no attention mask, which would rule out flash attention.
    sparse, first = mode in ("sparse", "flex"), list(padded(8))
    room = -(-max(int((rows["labels"] != -100).sum()) for rows in first) // 8) * 8
    masked = np.mean([rows["attention_mask"].float().mean() for rows in first]) < 0.98

    def batches() -> Iterator[dict[str, Tensor]]:
        return (with_targets(rows, room, masked) if sparse else rows for rows in padded(settings.max_steps))

    def append_row(step: int, logs: dict[str, float]) -> None:
        if rank == 0:
            with (settings.output_dir / "metrics.jsonl").open("a") as file:
                print(json.dumps({"step": step, "loss": logs.get("loss")}), file=file)

    config = transformers.AutoConfig.for_model(**json.loads(Path(settings.model).read_text()), sparse_prediction=True)
    task = transformers.AutoModelForMaskedLM if settings.objective == "mlm" else transformers.AutoModelForPreTraining
    if sparse:
        config.vocab_size += -config.vocab_size % 64  # tensor cores want aligned rows
    if settings.dropout is not None:
        config.hidden_dropout_prob = config.attention_probs_dropout_prob = settings.dropout
    # Of the two stock models, only ModernBERT reads `sparse_prediction`.
    model = task.from_config(config, attn_implementation="flex_attention" if mode == "flex" else None)  # SDPA if it can
    arguments = training_arguments(
        settings.output_dir,
        max_steps=settings.max_steps,
        gradient_accumulation_steps=accumulation,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        optim="adamw_torch_fused",
        torch_compile=mode != "eager",
        use_cpu=not on_gpu,
        bf16=settings.precision == "bf16",
        fp16=settings.precision == "fp16",
        ddp_backend=None if size == 1 else "nccl" if on_gpu else "gloo",
        ddp_find_unused_parameters=False,
        dataloader_num_workers=int(on_gpu),
        logging_strategy="steps",
        logging_steps=1,
        logging_nan_inf_filter=False,
        report_to="tensorboard",
    )
    HfTrainer(SparseHead(model) if sparse else model, arguments, batches=batches, after_log=append_row).train()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
