"""Hugging Face's `Trainer`, as every benchmark runs it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

Batches = Callable[[], Iterator[dict[str, Tensor]]]

_QUIET = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}


def training_arguments(folder: str | Path, **settings: Any) -> transformers.TrainingArguments:
    """The library's defaults, but nothing is saved, logged or reported unless `settings` ask for it."""
    return transformers.TrainingArguments(output_dir=str(folder), **_QUIET | settings)


class HfTrainer(transformers.Trainer):
    """The stock `Trainer`, which takes the keywords in `stock`, with these additions.

    `batches` yields ready micro-batches, in place of a data set and a collator.
    `rate_factor` replaces the schedule: it multiplies the learning rate, and training ends when it reaches 0.
    `after_step` is called with each step's number, and `after_log` with the number and the logged values.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        arguments: transformers.TrainingArguments,
        *,
        batches: Batches | None = None,
        rate_factor: Callable[[], float] | None = None,
        after_step: Callable[[int], None] = lambda step: None,
        after_log: Callable[[int, dict[str, float]], None] = lambda step, logs: None,
        **stock: Any,
    ) -> None:
        class Hooks(transformers.TrainerCallback):
            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                after_step(state.global_step)
                if rate_factor:
                    control.should_training_stop = not rate_factor()

            def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
                after_log(state.global_step, logs)

        if batches:
            stock["train_dataset"] = _ReadyBatches(batches)
        super().__init__(model, arguments, callbacks=[Hooks()], **stock)
        self._rate_factor = rate_factor
        if arguments.logging_strategy == "no":
            self.remove_callback(transformers.PrinterCallback)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, _ReadyBatches):
            return super().get_train_dataloader()
        workers, on_gpu = self.args.dataloader_num_workers, not self.args.use_cpu
        return torch.utils.data.DataLoader(self.train_dataset, batch_size=None, num_workers=workers, pin_memory=on_gpu)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if not self._rate_factor:
            return super().create_scheduler(num_training_steps, optimizer)
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda _: self._rate_factor())
        return self.lr_scheduler


class _ReadyBatches(torch.utils.data.IterableDataset):
    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return self._batches()
