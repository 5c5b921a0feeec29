"""Forward and backward as CUDA graphs, since launching their kernels from Python can take longer than running them."""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pretrain.engines.autograd import AutogradEngine
from pretrain.model import Inputs
from pretrain.model.memory import ROOM_FOR_GRAPHS
from pretrain.objectives import Objective
from pretrain.objectives.objective import Weighted
from pretrain.parallel import buffers

log = logging.getLogger(__name__)

_MOST_SHAPES = 64
# In micro-batches. A graph is evicted only after this many without a replay, so recording is never the main cost.
_IDLE_LIMIT = 200

Pieces = list[tuple[torch.cuda.CUDAGraph, list[str]]]  # each with the parameters whose gradients it completes


@dataclass
class _Recording:
    inputs: list[Tensor]  # what the graphs read
    pieces: Pieces
    last_used: int = 0

    @property
    def tokens(self) -> int:
        return len(self.inputs[0])


class CudaGraphEngine(AutogradEngine):
    """The first micro-batch of a shape runs eagerly, which compiles its kernels, and the second is recorded.

    A replay gives the same bits as an eager run, so it does not matter which micro-batches were replayed.
    """

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        self.micro_batches = self.replayed = 0
        self.recordings: dict[tuple[int, ...], _Recording] = {}
        self._seen: set[tuple[int, ...]] = set()
        self._paused_until = 0.0  # the count of micro-batches at which recording is tried again
        self._replayed_at_last_check, self._has_warned = 0, False
        self._stream, self._pool = torch.cuda.Stream(objective.device), torch.cuda.graph_pool_handle()
        self._losses = torch.zeros(self.parts, device=objective.device)
        self._on_gradient: Callable[[str], None] = lambda _: None
        self.reset()

    def reset(self) -> None:
        self._seen.clear()
        self.recordings.clear()
        torch.cuda.reset_peak_memory_stats()  # from now on the peak shows what a micro-batch needs

    def watch(
        self, parameters: Mapping[str, nn.Parameter], on_gradient: Callable[[str], None]
    ) -> list[RemovableHandle]:
        self._on_gradient = on_gradient
        return super().watch(parameters, lambda name: self._on_gradient(name))

    def _backward(self, batch: Weighted, scale: float) -> Tensor:
        inputs = Inputs.of(self.objective.pad(batch.batch, batch.is_transient), self.objective.device)
        factors = torch.tensor(batch.factors(scale), pin_memory=True).to(self.objective.device, non_blocking=True)
        tensors = [*inputs.tensors(), factors]
        shape = (*map(len, tensors), *inputs.all_layout.bounds, *inputs.read_layout.bounds)
        is_due = shape in self._seen and shape not in self.recordings
        if is_due and self._make_room(len(inputs.input_ids)) and (pieces := self._record(inputs, factors)):
            self.recordings[shape] = _Recording(tensors, pieces)
        self._seen.add(shape)
        self._count(recording := self.recordings.get(shape))
        if recording is None:
            return self.passes(inputs, factors)
        if recording.inputs is not tensors:
            torch._foreach_copy_(recording.inputs, tensors)
        for graph, names in recording.pieces:
            graph.replay()
            for name in names:
                self._on_gradient(name)
        return self._losses.clone()

    def _count(self, recording: _Recording | None) -> None:
        self.micro_batches += 1
        if recording:
            self.replayed, recording.last_used = self.replayed + 1, self.micro_batches
        if self.micro_batches % _IDLE_LIMIT:
            return
        recent, self._replayed_at_last_check = self.replayed - self._replayed_at_last_check, self.replayed
        if recent < _IDLE_LIMIT / 2:
            cause = "their shapes vary too much"
            if self.micro_batches <= self._paused_until:
                cause = "the GPU has no memory left for graphs; a lower --micro-batch-size would free some"
            self._warn(f"only {recent} of the last {_IDLE_LIMIT} micro-batches were replayed as CUDA graphs ({cause})")

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            message = "%s. The run goes on with the same results, but launching kernels one by one can be slower"
            log.warning(message, problem, extra={"any_rank": True})
        self._has_warned = True

    def _make_room(self, tokens: int) -> bool:
        """Returns whether a micro-batch of `tokens` may be recorded now. It may drop other recordings for that."""
        if self.micro_batches < self._paused_until:
            return False
        idle = {shape: self.micro_batches - each.last_used for shape, each in self.recordings.items()}
        if len(idle) >= _MOST_SHAPES and max(idle.values(), default=0) < _IDLE_LIMIT:
            return False
        # Replays may be under way. They use the memory that is freed here, and the random state that a capture writes.
        torch.cuda.synchronize()
        if len(idle) >= _MOST_SHAPES:
            del self.recordings[max(idle, key=idle.__getitem__)]
        # Graphs share a memory pool. A larger shape makes it grow, and it is freed only with the last graph.
        grows = all(each.tokens < tokens for each in self.recordings.values())
        if _has_memory(ROOM_FOR_GRAPHS if grows else ROOM_FOR_GRAPHS / 2):
            return True
        if grows and self.recordings:
            self.recordings.clear()
            return self._make_room(tokens)
        self._paused_until = self.micro_batches + _IDLE_LIMIT
        return False

    def _record(self, inputs: Inputs, factors: Tensor) -> Pieces | None:
        """A failure drops all graphs. Unless it was for lack of memory, it would recur, so none is recorded again."""
        if not self.recordings:
            self._pool = torch.cuda.graph_pool_handle()
        try:
            pieces = self._capture(inputs, factors)
        except Exception as error:  # CUDA's, torch's and Triton's share no class. A real fault recurs in the eager run
            self.recordings.clear()
            self._paused_until = (
                self.micro_batches + _IDLE_LIMIT if isinstance(error, torch.OutOfMemoryError) else math.inf
            )
            self._leave_capture()
            cause = str(error).strip().partition("\n")[0]
            self._warn(f"recording a CUDA graph failed ({cause})")
            return None
        torch.cuda.synchronize()
        return pieces

    def _leave_capture(self) -> None:
        """When CUDA refuses to end a capture, torch 2.11 leaves the generator and the allocator in it."""
        index = self.objective.device.index
        generator = torch.cuda.default_generators[index]
        generator.graphsafe_set_state(generator.clone_state())
        with contextlib.suppress(RuntimeError):  # it has left already
            torch._C._cuda_endAllocateToPool(index, self._pool)

    def _capture(self, inputs: Inputs, factors: Tensor) -> Pieces:
        """Runs no kernel. The backward pass is cut into pieces, so that finished buckets can be sent between them."""
        pieces: Pieces = []
        sizes = {name: parameter.numel() for name, parameter in self.objective.model.named_parameters()}

        def begin() -> None:
            pieces.append((graph := torch.cuda.CUDAGraph(), []))
            graph.capture_begin(self._pool, capture_error_mode="relaxed")  # the checkpoint and NCCL threads call CUDA

        def note(name: str) -> None:
            graph, names = pieces[-1]
            names.append(name)
            if sum(sizes[name] for name in names) >= buffers.BUCKET_ELEMENTS // 2:
                graph.capture_end()
                begin()

        on_gradient, self._on_gradient = self._on_gradient, note
        with (
            torch.cuda.stream(self._stream),
            torch.autograd.set_multithreading_enabled(False),  # a piece must end in the thread that began it
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                begin()
                self._losses.copy_(self.passes(inputs, factors))
                pieces[-1][0].capture_end()
            except BaseException:
                with contextlib.suppress(RuntimeError, IndexError):
                    pieces[-1][0].capture_end()
                raise
            finally:
                self._on_gradient = on_gradient
        return pieces


def _has_memory(micro_batches: float) -> bool:
    torch.cuda.empty_cache()
    needed = micro_batches * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
    return needed < torch.cuda.mem_get_info()[0]
