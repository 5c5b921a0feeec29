"""Runs a trained model in the fastest precision whose answers are finite."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar, cast

import torch

from pretrain.errors import DivergedError, UserError
from pretrain.model import Ops, choose_ops
from pretrain.model.ops.cpu import CpuOps
from pretrain.model.ops.int16 import Int16Ops
from pretrain.model.ops_choice import int16_is_faster
from pretrain.parallel import Group
from pretrain.tasks.onnx_network import OnnxNetwork
from pretrain.tasks.runner import Runner
from pretrain.tasks.trained import Trained
from pretrain.trainer.out_of_memory import halving_until_it_fits
from pretrain.trainer.precision import DTYPES, Precision

log = logging.getLogger(__name__)

T = TypeVar("T")

_TOKENS = {"cpu": 2048, "cuda": 65_536}  # in a micro-batch. On a CPU, malloc would map more anew each time


class Answering:
    """Making it is collective, and gives every rank the weights. Each rank then works alone, unless `together`."""

    def __init__(
        self,
        model: Trained,
        device: torch.device,
        precision: str | None,
        micro_batch_size: int | None,
        group: Group,
        *,
        together: bool = False,
    ) -> None:
        network, self._location = model.network.to(device), model.setup.location
        if weights := list(network.state_dict().values()):
            group.broadcast_weights(weights)
        run = Runner(
            network, Ops(), "fp32", device, group if together else Group(), _TOKENS[device.type], micro_batch_size
        )
        self._runners = [run]  # the first is at work, and the last is in fp32
        if isinstance(network, OnnxNetwork):
            return
        run.ops = choose_ops(model.setup.config, device, torch.float32, group)
        kernels = run.ops.kernels if isinstance(run.ops, CpuOps) else None
        if precision is None:
            has_int16 = int16_is_faster(run.ops, group)
            precision = "fp16" if device.type == "cuda" else "int16" if has_int16 else "fp32"
        if precision == "int16":
            if not kernels:
                raise UserError("--precision int16 needs the CPU kernels, which do not run this model here")
            self._runners.insert(0, replace(run, ops=Int16Ops(kernels)))
        elif precision != "fp32":
            ops = choose_ops(model.setup.config, device, DTYPES[precision], group)
            context = cast(Precision, "fp32" if ops.rounds_itself else precision)
            self._runners.insert(0, replace(run, ops=ops, precision=context))

    @torch.no_grad()
    def attempt(self, work: Callable[[Runner], T]) -> T:
        """After an overflow, this and all later work is done in fp32."""
        run = self._runners[0]
        try:
            return halving_until_it_fits(lambda: work(run), run.halve)
        except DivergedError:
            if len(self._runners) == 1:
                raise UserError(f"the outputs of {self._location} are not finite: its weights are damaged") from None
        log.warning("%s overflows 16 bits, so it goes on in fp32", self._location)
        del self._runners[0]
        return self.attempt(work)
