"""Whatever lies beyond the step that training starts from is moved aside, never deleted."""

import logging
import os
import shutil

from pretrain.run.observers.metrics_file import end_of_rows
from pretrain.store.checkpoints import path_of, steps_in
from pretrain.store.files import sync
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)


def clear_the_way(folder: RunFolder, step: int, repeats_row: bool, rolls_back: bool) -> None:
    """With `repeats_row`, the run will log this step's row again, with its evaluation."""
    later = [path_of(folder, each) for each in reversed(steps_in(folder)) if each > step]
    moved = [folder.model] * folder.model.exists() + later
    end = end_of_rows(folder, step)
    has_later_rows = folder.metrics.exists() and folder.metrics.stat().st_size > end
    if moved or has_later_rows:
        place = folder.new_place_aside(f"before-resuming-step-{step}")
        moved += [folder.tensorboard] * (step == 0 and folder.tensorboard.exists())
        if folder.config.exists():
            shutil.copy(folder.config, place)
        if folder.metrics.exists() and (has_later_rows or rolls_back):
            with folder.metrics.open("rb") as rows, (place / folder.metrics.name).open("wb") as kept:
                rows.seek(0 if rolls_back else end)  # after a crash, only the rows that will be made again
                shutil.copyfileobj(rows, kept)
            sync(place / folder.metrics.name)
        for path in moved:
            shutil.move(path, place)  # checkpoints/ may be a link to another disk
        names = [path.name for path in moved] + ["the later rows of metrics.jsonl"] * has_later_rows
        log.info("Moved %s to %s", ", ".join(names), place)
    if folder.metrics.exists():
        os.truncate(folder.metrics, end_of_rows(folder, step - repeats_row))
