"""Saving without holding training up: the state is copied in memory, and a thread writes the copy."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from pretrain.errors import UserError
from pretrain.model import ModelConfig
from pretrain.model.io.huggingface import read_weights, save_tokenizer, write_stock
from pretrain.run.job import Job
from pretrain.store.checkpoints import Checkpoint, path_of, steps_in, write_checkpoint
from pretrain.store.run_folder import RunFolder

_MOMENTS = "optimizer.safetensors"  # beside the files of a `transformers` folder


def read_trainer_state(checkpoint: Checkpoint, config: ModelConfig) -> dict[str, Any]:
    """For `Trainer.load_state_dict`. The tensors are mapped, so a rank reads only the moments that it owns."""
    moments: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in load_file(checkpoint.path / _MOMENTS).items():
        moment, name = key.split("/", 1)
        moments.setdefault(moment, {})[name] = tensor
    weights = read_weights(checkpoint.path, config)
    return {**checkpoint.record["trainer"], "model": weights, "moments": [moments[key] for key in sorted(moments)]}


class CheckpointWriter:
    def __init__(self, job: Job, folder: RunFolder) -> None:
        self._job, self._trainer, self._folder = job, (trainer := job.trainer), folder
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        # Rank 0's copies of the weights and the moments, touched now so that no save waits for page faults.
        values, count = trainer.buffers.values, (1 + len(trainer.optimizer_state.moments)) * (trainer.rank == 0)
        self._copies = [torch.zeros(len(values), pin_memory=values.is_cuda) for _ in range(count)]

    @property
    def failed(self) -> bool:
        """Whether `wait` would raise, on this rank."""
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def save(
        self,
        record: dict[str, Any],
        before: Callable[[], None] = lambda: None,
        after: Callable[[], None] = lambda: None,
    ) -> None:
        """Collective. `record` is rank 0's. The writing thread calls `before`, and `after` if it has succeeded."""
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
        moments = {
            f"moment{number}/{name}": tensor
            for number, copy in enumerate(self._copies[1:], 1)
            for name, tensor in buffers.by_name(copy).items()
        }
        path = path_of(self._folder, trainer.steps)
        config = self._job.saved_config  # the next phase may replace it

        def write_files(folder: Path) -> None:
            write_stock(folder, config, weights)
            save_tokenizer(self._job.data.tokenizer, config, folder)
            save_file(moments, folder / _MOMENTS)

        def write() -> None:
            try:
                before()
                write_checkpoint(path, record, write_files)
            except (OSError, SafetensorError) as error:
                whole = steps_in(self._folder)
                fallback = f"the run will resume from step {whole[-1]}" if whole else "the run has no earlier one"
                raise UserError(f"cannot write {path}: {error}; {fallback}") from error
            self._folder.note_saved()
            after()

        self._writing = self._thread.submit(write)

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
