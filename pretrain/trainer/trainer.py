"""The trainer: one optimizer step from micro-batches, on any number of ranks."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import xxhash
from torch import nn

from pretrain.errors import DivergedError
from pretrain.optim import Adam, DynamicLossScaler, LossScaler
from pretrain.optim.optimizer import Optimizer
from pretrain.optim.state import Update, squared_norms
from pretrain.parallel import Group, connect
from pretrain.parallel.buffers import FlatBuffers
from pretrain.parallel.reducer import Reducer
from pretrain.trainer.engine import Engine, LossFunction, LossFunctionEngine
from pretrain.trainer.out_of_memory import Shortage
from pretrain.trainer.precision import DTYPES, Precision

STATE_VERSION = 1
# At scale 65,536, a mean over up to twice this many terms (the masks of 256 x 128 tokens) loses 0.1% to underflow.
_TERMS_AT_PLAIN_SCALE = 4096


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float  # over all micro-batches and ranks, before the update
    loss_parts: tuple[float, ...]
    grad_norm: float  # unscaled, before clipping
    loss_scale: float  # the one this step used
    learning_rate: float
    skipped: bool  # the gradient was not finite, so weights, optimizer state and schedule are unchanged


class Trainer:
    """Trains `model` in place, on the device where it is. Under a launcher, every rank must make the same calls.

    `loss_fn(model, micro_batch)` returns a scalar. With `reduction="mean"` a step follows the mean of those over all
    micro-batches of all ranks; with `"sum"`, their sum, for losses already divided by a count of the whole step.
    `schedule` maps the number of applied updates to a learning rate. `zero` shards the optimizer's state over ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction | Engine,
        optimizer: Optimizer | None = None,
        *,
        schedule: Callable[[int], float] | None = None,
        precision: Precision = "fp16",
        loss_scaler: LossScaler | None = None,
        reduction: Literal["mean", "sum"] = "mean",
        allreduce_post_accumulation: bool = True,
        allreduce_16_bit: bool = False,
        zero: bool = False,
        max_skipped_steps: int | None = 50,
        seed: int = 0,
        group: Group | None = None,
    ) -> None:
        if precision not in DTYPES:
            raise ValueError(f"precision must be one of {', '.join(DTYPES)}, not {precision!r}")
        if reduction not in ("mean", "sum"):
            raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        if not trainable:
            raise ValueError("the model has no trainable parameter")
        if len({(parameter.dtype, parameter.device) for parameter in trainable.values()}) > 1 or any(
            parameter.dtype != torch.float32 for parameter in trainable.values()
        ):
            raise ValueError("the parameters must be fp32 and on one device; `precision` chooses the arithmetic")

        self.model = model
        self.optimizer = optimizer or Adam()
        self.schedule = schedule
        self.loss_scaler = loss_scaler or (DynamicLossScaler() if precision == "fp16" else LossScaler(1.0))
        self.steps = 0  # attempted updates
        self.updates = 0  # applied ones
        self.group = group or connect()
        self.rank, self.size = self.group.rank, self.group.size
        self.seed = seed
        self.after_micro_batch: Callable[[], None] = lambda: None
        self._precision = precision
        self.buffers = FlatBuffers(trainable, self.group, zero)
        self.optimizer_state = self.optimizer.new_state(self.buffers)
        self.engine = loss_fn if isinstance(loss_fn, Engine) else LossFunctionEngine(model, loss_fn, precision)
        self._reducer = Reducer(self.buffers, DTYPES[precision] if allreduce_16_bit else torch.float32)
        if self.buffers.transport.overlaps:
            for hook in self.engine.watch(trainable, self._reducer.on_gradient):
                weakref.finalize(self, hook.remove)  # or the parameters would keep the buffers alive for ever
        self._mean = reduction == "mean"
        self._reduce_every_micro_batch = not allreduce_post_accumulation
        self._max_skipped_steps = max_skipped_steps
        self._skipped_in_a_row = 0
        self._losses = self.buffers.values.new_zeros(self.engine.parts, dtype=torch.float64)
        self._start_step()
        values, fixed = self.buffers.values, (*(p for p in model.parameters() if not p.requires_grad), *model.buffers())
        others = [each for each in fixed if self.size > 1 and each.is_contiguous() and each.device == values.device]
        self.group.broadcast_weights([*others, *(values[bucket] for bucket in self.buffers.buckets)])

    def _start_step(self) -> None:
        self._losses.zero_()
        self.step_scale: float | None = None  # the loss scale of this step's micro-batches
        self._own_scale = True
        self.micro_batches = self._filled = 0  # accumulated in this step: all, and those with samples
        self._reducing = False
        self._shortage = Shortage()
        self._reducer.wire_divisor = 1.0

    def change_optimizer(self, optimizer: Optimizer) -> None:
        """Collective. Switch to an optimizer of the same class with other settings, and keep the moments."""
        moments, self.optimizer = self.optimizer_state.moments, optimizer
        self.optimizer_state = optimizer.new_state(self.buffers)
        self.optimizer_state.moments = moments

    def discard(self) -> None:
        """Collective. Forget the micro-batches since the last update."""
        if self._reducing:
            self._reducer.finish()
        self._forget_step()

    def _forget_step(self) -> None:
        self.buffers.gradients.zero_()
        self._start_step()

    def scale_for(self, terms: float) -> None:
        """Call it before a step whose loss is a mean over very many terms, such as a large batch's masked tokens.

        Each term's gradient would underflow in fp16, so the backward passes run at a scale that is higher by a power
        of two. Their sum would then overflow a 16-bit allreduce, so that factor is divided out before it is sent.
        """
        if self._precision == "fp16":
            self._reducer.wire_divisor = float(1 << max(0, int(terms // _TERMS_AT_PLAIN_SCALE).bit_length() - 1))

    def step(
        self, micro_batches: Sequence[Any], *, learning_rate: float | None = None, loss_scale: float | None = None
    ) -> StepResult:
        """Accumulate over this rank's micro-batches and update. None stands for a micro-batch with no samples.

        A `learning_rate` takes the schedule's place for this step, and a `loss_scale` the scaler's. If a pass runs
        out of GPU memory on any rank, all raise `torch.OutOfMemoryError`, and the step can be taken again.
        """
        for number, batch in enumerate(micro_batches, 1):
            accumulate = partial(self.accumulate, last=number == len(micro_batches), loss_scale=loss_scale)
            self._shortage.attempt(partial(accumulate, None if self._shortage.message else batch))
            self.after_micro_batch()
        return self.update(learning_rate=learning_rate)

    def accumulate(self, batch: Any, *, last: bool = False, loss_scale: float | None = None) -> None:
        """Add one micro-batch's gradient. With `last`, its backward pass overlaps the allreduce."""
        scale = self.loss_scaler.loss_scale if loss_scale is None else float(loss_scale)
        if not 0 < scale < math.inf:
            raise ValueError(f"the loss scale must be positive, not {scale}")
        if self.step_scale is None:
            self.step_scale, self._own_scale = scale, loss_scale is None
            self.buffers.attach_gradients()
            self.model.train()
            self.engine.start_step()
        elif scale != self.step_scale:
            raise ValueError(f"the loss scale changed from {self.step_scale} to {scale} within one step")

        if self._reducing:
            self._reducer.finish()
            self._reducer.keep_one_copy()
        self._reducing = last or self._reduce_every_micro_batch
        if self._reducing:
            self._reducer.begin()
        if batch is not None:
            with self._seeded():
                self._losses += self.engine.backward(batch, scale * self._reducer.wire_divisor)
            self._filled += 1
        self.micro_batches += 1

    def update(self, *, learning_rate: float | None = None) -> StepResult:
        """End the step: sum the gradient over ranks, then apply it unless it overflowed on any."""
        self._reducer.finish()
        if learning_rate is None:
            learning_rate = self.schedule(self.updates) if self.schedule else self.optimizer.learning_rate
        learning_rate, scale = float(learning_rate), self.step_scale or self.loss_scaler.loss_scale
        if not 0 <= learning_rate < math.inf:
            raise ValueError(f"the learning rate must be finite and not negative, not {learning_rate}")

        # Each rank squares its own part, so all get the same norm. `tolist` is the step's only wait for a GPU.
        own_parts = [self.buffers.gradients[part] for part in self.buffers.parts]
        squares = squared_norms(own_parts, self.optimizer_state.kernels).sum(0, keepdim=True)
        shortage, own = self._shortage, torch.cat([squares, self._losses]).tolist()
        short, filled, square, *losses = self.group.sum([bool(shortage.message), self._filled, *own])
        if short:
            self._forget_step()
            shortage.raise_on_all(self.group)
        count = max(1.0, filled) if self._mean else 1.0
        divisor = scale * self._reducer.wire_divisor * count
        norm = math.sqrt(square) / divisor
        finite = math.isfinite(norm)
        if finite:
            self.updates += 1
            with torch.no_grad(), self.engine.updating():
                self.optimizer.step(self.optimizer_state, Update(learning_rate, self.updates, divisor, norm))
                self.buffers.share_values()
        if not finite:
            self.buffers.gradients.zero_()
        elif self.buffers.sharded:  # an optimizer zeroes only the gradients that it has applied
            self._reducer.keep_one_copy()
        if self._own_scale:
            self.loss_scaler.update(finite)
        self.steps += 1
        self._start_step()

        parts = tuple(loss / count for loss in losses)
        result = StepResult(sum(parts), parts, norm, scale, learning_rate, not finite)
        self._skipped_in_a_row = 0 if finite else self._skipped_in_a_row + 1
        if self._max_skipped_steps is not None and self._skipped_in_a_row >= self._max_skipped_steps:
            raise DivergedError(self._explain_divergence(result))
        return result

    def progress(self) -> dict[str, Any]:
        """The state that is not a tensor, as JSON values."""
        return {
            "version": STATE_VERSION,
            "optimizer": type(self.optimizer).__name__,
            "steps": self.steps,
            "updates": self.updates,
            "skipped_in_a_row": self._skipped_in_a_row,
            "loss_scaler": self.loss_scaler.state_dict(),
        }

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything, on the CPU and keyed by parameter name, so it loads on any number of ranks."""
        if self.micro_batches:
            raise RuntimeError("the trainer is in the middle of a step: call update() first")
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}
        return {**self.progress(), "model": weights, "moments": self.optimizer_state.whole_moments()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["version"] > STATE_VERSION:
            raise ValueError(f"this state has version {state['version']}: it needs a newer release of pretrain")
        if state["optimizer"] != type(self.optimizer).__name__:
            raise ValueError(f"this state is {state['optimizer']}'s, not {type(self.optimizer).__name__}'s")
        self.model.load_state_dict(state["model"])
        for tensors, moment in zip(state["moments"], self.optimizer_state.moments, strict=True):
            self.buffers.scatter_state(tensors, moment)
        self.loss_scaler.load_state_dict(state["loss_scaler"])
        self.steps, self.updates, self._skipped_in_a_row = state["steps"], state["updates"], state["skipped_in_a_row"]
        self._forget_step()

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Seeds dropout from the position in the run, so there is no generator to save. The caller's is restored."""
        values = self.buffers.values
        gpus = [values.device.index] if values.is_cuda else []
        seed = xxhash.xxh3_64_intdigest(f"{self.seed} {self.steps} {self.rank} {self.micro_batches}".encode())
        with torch.random.fork_rng(gpus, device_type="cuda"):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seed >> 1)
            yield

    def _explain_divergence(self, last: StepResult) -> str:
        if math.isfinite(last.loss):
            cause = f"the gradient overflows even at loss scale {last.loss_scale:g}"
        else:
            cause = "the loss itself is not finite, which no loss scale can mend"
        return (
            f"{self._skipped_in_a_row} updates in a row were skipped, up to step {self.steps}: {cause}. "
            "Lower the learning rate, lengthen the warmup, or use bf16"
        )
