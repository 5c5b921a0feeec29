"""Runs a trained model on one rank, in the fastest precision whose answers are finite."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from pretrain.errors import DivergedError, UserError
from pretrain.model import Ops, choose_ops
from pretrain.parallel import Group
from pretrain.tasks.onnx_network import OnnxNetwork
from pretrain.tasks.runner import Runner
from pretrain.tasks.trained import Trained
from pretrain.trainer.out_of_memory import halving_until_it_fits
from pretrain.trainer.precision import DTYPES, Precision

log = logging.getLogger(__name__)

T = TypeVar("T")

_TOKENS = {"cpu": 2048, "cuda": 65_536}  # in a micro-batch. On a CPU, more leave the cache


class Answering:
    """Making it is collective, and gives every rank the weights."""

    def __init__(
        self,
        model: Trained,
        device: torch.device,
        precision: Precision | None,
        micro_batch_size: int | None,
        group: Group,
    ) -> None:
        network, self._location, alone = model.network.to(device), model.setup.location, Group()
        if weights := list(network.state_dict().values()):
            group.broadcast_weights(weights)
        precisions: list[Precision] = [precision or ("fp16" if device.type == "cuda" else "fp32"), "fp32"]
        self._runners = []
        for each in dict.fromkeys(precisions):
            is_onnx = isinstance(network, OnnxNetwork)
            ops = Ops() if is_onnx else choose_ops(model.setup.config, device, DTYPES[each], group)
            context = "fp32" if ops.rounds_itself else each
            self._runners.append(Runner(network, ops, context, device, alone, _TOKENS[device.type], micro_batch_size))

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
