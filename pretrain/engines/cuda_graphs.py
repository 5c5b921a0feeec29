"""Both passes as CUDA graphs. Launching their hundreds of kernels from Python can take longer than running them."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pretrain.engines.autograd import AutogradEngine
from pretrain.errors import UserError
from pretrain.model import Inputs
from pretrain.objectives import Objective
from pretrain.objectives.objective import Weighted
from pretrain.parallel import buffers
from pretrain.trainer.engine import Engine

log = logging.getLogger(__name__)

_MOST_SHAPES = 64


@dataclass(frozen=True)
class _Recording:
    inputs: list[Tensor]  # what the graphs read
    pieces: list[tuple[torch.cuda.CUDAGraph, list[str]]]  # each with the parameters whose gradients it completes


class CudaGraphEngine(Engine):
    """A shape runs as usual when it first comes, which compiles what it needs, and is recorded when it comes again.

    A replay gives the same bits as a usual run, so it does not matter which micro-batches were replayed.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective, self._engine = objective, AutogradEngine(objective)
        self.parts = self._engine.parts
        self._seen: set[tuple[int, ...]] = set()
        self.recordings: dict[tuple[int, ...], _Recording | None] = {}  # None where there was no room
        self._stream, self._pool = torch.cuda.Stream(objective.device), torch.cuda.graph_pool_handle()
        self._losses = torch.zeros(self.parts, device=objective.device)
        self._on_gradient: Callable[[str], None] = lambda _: None

    def reset(self) -> None:
        self._seen.clear()
        self.recordings.clear()
        self._pool = torch.cuda.graph_pool_handle()

    def updating(self) -> contextlib.AbstractContextManager[None]:
        return self._engine.updating()

    def watch(self, parameters: Mapping[str, nn.Parameter], on_gradient: Callable[[str], None]) -> None:
        self._on_gradient = on_gradient
        super().watch(parameters, lambda name: self._on_gradient(name))

    def backward(self, batch: Weighted, scale: float) -> Tensor:
        inputs = Inputs.of(self._objective.pad(batch.batch), self._objective.device)
        factors = torch.tensor(batch.factors(scale), pin_memory=True).to(self._objective.device, non_blocking=True)
        tensors = [*inputs.tensors(), factors]
        shape = (*map(len, tensors), *inputs.all_layout.bounds, *inputs.read_layout.bounds)
        if shape in self._seen and shape not in self.recordings:
            self.recordings[shape] = _Recording(tensors, self._record(inputs, factors)) if self._has_room() else None
        self._seen.add(shape)
        if (recording := self.recordings.get(shape)) is None:
            return self._engine.passes(inputs, factors)
        if recording.inputs is not tensors:
            torch._foreach_copy_(recording.inputs, tensors)
        for graph, names in recording.pieces:
            graph.replay()
            for name in names:
                self._on_gradient(name)
        return self._losses.clone()

    def _has_room(self) -> bool:
        """Recordings keep their memory, and a usual run must still fit beside them."""
        if len(self.recordings) >= _MOST_SHAPES:
            return False
        torch.cuda.empty_cache()
        needed = 2.5 * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
        has_room = needed < torch.cuda.mem_get_info()[0]
        if not has_room and all(self.recordings.values()):
            message = "no memory is left for another CUDA graph, so some micro-batches launch their kernels one by one"
            log.warning(message, extra={"any_rank": True})
        return has_room

    def _record(self, inputs: Inputs, factors: Tensor) -> list[tuple[torch.cuda.CUDAGraph, list[str]]]:
        """Runs nothing. The backward pass is cut into pieces, so that finished buckets can leave between them."""
        pieces: list[tuple[torch.cuda.CUDAGraph, list[str]]] = []
        sizes = {name: parameter.numel() for name, parameter in self._objective.model.named_parameters()}

        def begin() -> None:
            pieces.append((graph := torch.cuda.CUDAGraph(), []))
            graph.capture_begin(self._pool, capture_error_mode="relaxed")  # other threads save, and watch NCCL

        def note(name: str) -> None:
            graph, names = pieces[-1]
            names.append(name)
            if sum(sizes[name] for name in names) >= buffers.BUCKET_ELEMENTS // 2:
                graph.capture_end()
                begin()

        on_gradient, self._on_gradient = self._on_gradient, note
        torch.cuda.synchronize()  # beginning a recording writes the random state that replays read
        try:
            with (
                torch.cuda.stream(self._stream),
                torch.autograd.set_multithreading_enabled(False),  # a piece must end in the thread that began it
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                begin()
                self._losses.copy_(self._engine.passes(inputs, factors))
                pieces[-1][0].capture_end()
        except RuntimeError as error:
            with contextlib.suppress(RuntimeError, IndexError), torch.cuda.stream(self._stream):
                pieces[-1][0].capture_end()
            cause = str(error).strip().splitlines()[0]
            raise UserError(f"recording a CUDA graph failed ({cause}): pass --no-cuda-graphs") from error
        finally:
            self._on_gradient = on_gradient
        torch.cuda.synchronize()
        return pieces
