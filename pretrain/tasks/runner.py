"""Runs a model on one rank's micro-batches, and gathers the outputs of all ranks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pretrain.data.arrays import Ints
from pretrain.errors import DivergedError
from pretrain.model import Inputs, Ops
from pretrain.model.inputs import send
from pretrain.parallel import Group
from pretrain.tasks.encoding import EncodedTexts
from pretrain.ticker import Ticker
from pretrain.trainer.out_of_memory import on_all_ranks_or_none
from pretrain.trainer.precision import Precision, forward_context


@dataclass
class Runner:
    model: nn.Module
    ops: Ops
    precision: Precision  # of the context that a forward pass needs
    device: torch.device
    group: Group
    tokens: int  # in a micro-batch, unless `micro_batch_size` decides
    micro_batch_size: int | None = None

    def __call__(self, texts: EncodedTexts, rows: Ints) -> Tensor:
        outputs: Tensor = self.model(Inputs.of(texts.batch(rows), self.device), self.ops)
        return outputs

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return send(array, self.device)

    def split(self, texts: EncodedTexts, rows: Ints) -> list[Ints]:
        return texts.split(rows, self.micro_batch_size, self.tokens)

    def halve(self) -> bool:
        """Makes the micro-batches smaller, if they can be."""
        if (self.micro_batch_size or self.tokens) == 1:
            return False
        self.tokens = max(1, self.tokens // 2)
        self.micro_batch_size = self.micro_batch_size and self.micro_batch_size // 2
        return True

    def gather(self, parts: Iterable[tuple[Ints, Tensor]], shape: tuple[int, int]) -> Tensor:
        """Collective. One table from all ranks' parts, each of which names the rows that it fills. The rest is 0."""

        def fill() -> Tensor:
            table = torch.zeros(shape, device=self.device)
            for rows, values in parts:
                table[self.tensor(rows)] = values.detach().float()
            return table

        table = on_all_ranks_or_none(fill, self.group)
        self.group.transport(self.device).all_reduce(table.view(-1))()
        return table

    def outputs(
        self, texts: EncodedTexts, width: int, reduce: Callable[[Tensor], Tensor], ticker: Ticker | None = None
    ) -> Tensor:
        """Collective. [outputs, width]: all of the model's outputs for `texts`, each passed through `reduce`."""

        def part(rows: Ints) -> tuple[Ints, Tensor]:
            with forward_context(self.precision, self.device):
                outputs = self(texts, rows)
            answers = reduce(outputs).float().where(outputs.isfinite().all(1, keepdim=True), torch.nan)
            if ticker:
                ticker.tick(count=len(rows))
            return texts.outputs_of(rows), answers

        own = np.arange(self.group.rank, len(texts), self.group.size)
        table = self.gather(map(part, self.split(texts, own)), (texts.outputs, width))
        if not table.isfinite().all():
            raise DivergedError("the model's answers are not finite: lower --learning-rate")
        return table
