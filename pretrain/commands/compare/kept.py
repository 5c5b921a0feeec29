"""A cache of finished fine-tunes' predictions. A file's name is a hash of the model, the data, settings and code."""

import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import pretrain
from pretrain.errors import UserError
from pretrain.store.digests import digest, file_digest
from pretrain.store.files import new_file
from pretrain.tasks.fine_tuner import FineTuner, Fit, Predictions

log = logging.getLogger(__name__)

_DECIDING = {"epochs", "global_batch_size", "micro_batch_size", "warmup_proportion", "weight_decay"}


def _code_in(package: Path) -> str:
    return digest(sorted(file_digest(path) for path in package.rglob("*") if path.suffix in (".py", ".c", ".h")))


# Not the version, which an install from git keeps between releases. It is read now, as an upgrade may come mid-job.
_CODE = _code_in(Path(pretrain.__file__).parent)


class Kept:
    """It reads from all of `folders`, and writes to the first. The number of ranks may differ from job to job."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self.reused = 0

    def fit(self, tuner: FineTuner, rate: float, seed: int) -> Fit:
        """Collective. Fine-tunes, unless that has been done."""
        name = tuner.group.on_root(lambda: f"{_name(tuner, rate, seed)}.npz")
        found = next(filter(None, (_read(folder / name) for folder in self._folders)), None)
        if all(tuner.group.gather(found is not None)) and found:
            self.reused += 1
            return Fit(found)
        predictions = tuner.fit(rate, seed).predictions
        tuner.group.on_root(lambda: _write(self._folders[0] / name, predictions))
        return Fit(predictions)


def _name(tuner: FineTuner, rate: float, seed: int) -> str:
    data = {name: each.fingerprint for name, each in tuner.task.splits.items()}
    training = [tuner.settings.model_dump(include=_DECIDING), tuner.precision, rate, seed] if tuner.steps else None
    return digest([_CODE, tuner.start.fingerprint, tuner.task.fingerprint, data, training])


def _read(path: Path) -> Predictions | None:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        log.warning("%s is damaged, so that fine-tune is done again", path)
        return None


def _write(path: Path, predictions: Predictions) -> None:
    try:
        with new_file(path) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, **predictions)
    except OSError as error:
        raise UserError(f"cannot write in {path.parent}: {error.strerror}; the earlier fine-tunes are kept") from None
