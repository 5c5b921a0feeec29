"""Saving without holding training up: the state is copied in memory, and a thread writes the copy."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from safetensors import SafetensorError

from pretrain.data import Tokenizer
from pretrain.errors import UserError
from pretrain.model import Encoder
from pretrain.run.checkpoints import retention
from pretrain.run.checkpoints.checkpoint import Checkpoint, write_checkpoint
from pretrain.run.state import RunState
from pretrain.store.run_folder import RunFolder
from pretrain.trainer import Trainer


class CheckpointWriter:
    def __init__(
        self, trainer: Trainer, model: Encoder, tokenizer: Tokenizer, folder: RunFolder, keep_last: int
    ) -> None:
        self._trainer, self._model, self._tokenizer = trainer, model, tokenizer
        self._folder, self._keep_last = folder, keep_last
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        # Rank 0's copies of the weights and the moments, touched now so that no save waits for page faults.
        values, count = trainer.buffers.values, (1 + len(trainer.optimizer_state.moments)) * (trainer.rank == 0)
        self._copies = [torch.zeros(len(values), pin_memory=values.is_cuda) for _ in range(count)]

    @property
    def failed(self) -> bool:
        """Whether `wait` would raise, on this rank."""
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def save(self, state: RunState, first: Callable[[], None] = lambda: None) -> None:
        """Collective. `state` is rank 0's. The writing thread calls `first` before it begins."""
        self.wait()
        trainer, buffers = self._trainer, self._trainer.buffers
        self._refuse_drift()
        for number, moment in enumerate(trainer.optimizer_state.moments, 1):
            buffers.gather_state(moment, self._copies[number] if self._copies else None)
        if not self._copies:
            return
        weights = buffers.by_name(self._copies[0].copy_(buffers.values))
        weights |= {
            name: t.to("cpu", copy=True) for name, t in trainer.model.state_dict().items() if name not in weights
        }
        moments = [buffers.by_name(copy) for copy in self._copies[1:]]
        path, config = (
            retention.path_of(self._folder, trainer.steps),
            self._model.config,
        )  # the next phase may replace it
        state = state.model_copy(update={"step": trainer.steps, "trainer": trainer.progress()})

        def write() -> None:
            try:
                first()
                write_checkpoint(path, state, config, self._tokenizer, weights, moments)
            except (OSError, SafetensorError) as error:
                whole = retention.steps_in(self._folder)
                fallback = f"the run will resume from step {whole[-1]}" if whole else "the run has no earlier one"
                raise UserError(f"cannot write {path}: {error}; {fallback}") from error
            self._folder.note_saved()
            retention.prune(self._folder, self._keep_last)

        self._writing = self._thread.submit(write)

    def note_eval_loss(self, loss: float) -> None:
        """Collective. Adds it to the checkpoint that this step already has, which can then be kept as the best."""
        path = retention.path_of(self._folder, self._trainer.steps)
        self._trainer.group.on_root(lambda: Checkpoint.open(path, verify=False).note_eval_loss(loss))

    def wait(self) -> None:
        """Collective. Returns when the last checkpoint is on the disk."""
        writing, self._writing = self._writing, None
        self._trainer.group.on_root(lambda: writing.result() if writing else None)

    def close(self) -> None:
        """Whatever else went wrong, a checkpoint that is being written is finished."""
        self._thread.shutdown()

    def _refuse_drift(self) -> None:
        group = self._trainer.group
        if group.size == 1:
            return
        sums = [tuple(each) for each in group.gather(self._trainer.buffers.checksum())]
        usual = Counter(sums).most_common(1)[0][0]
        if odd := [rank for rank, each in enumerate(sums) if each != usual]:
            raise UserError(
                f"at step {self._trainer.steps} the weights of {group.name(odd)} have drifted from the other "
                "ranks', which points to faulty hardware or unlike nodes; this step was not saved, so running the "
                "command again resumes from the last good checkpoint"
            )
