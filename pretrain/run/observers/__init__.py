"""What watches a run on rank 0: its health, its logs and its trackers. Each gets every row, and owns its state."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pretrain.run.metric_rows import Row

log = logging.getLogger(__name__)


class Observer:
    """It is made with the state that it last gave, from `Job.stored_states`, and cuts its records back to that."""

    name: str  # of its state in a checkpoint, and in a warning

    def before_training(self, scores: Row) -> None:
        """The evaluation of a model that has come from --init-from."""

    def observe(self, row: Row) -> None:
        """A step's metrics, with those of its evaluation."""

    def state(self) -> dict[str, Any]:
        """A copy, in JSON values."""
        return {}

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the records that it counts on. The saving thread calls this."""

    def close(self) -> None:
        """After the last row."""


class Observers:
    """All of a rank's observers, in order. One that fails gets one warning, and training goes on."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._all: list[Observer] = []
        self._stored = dict(stored)  # an observer that could not be made keeps its state for the next job
        self._held: dict[str, Any] | None = None
        self._failed: set[str] = set()

    def add(self, *observers: Observer) -> None:
        self._all += observers

    def try_to_add(self, kind: type[Observer], *arguments: Any) -> None:
        """For one that writes as it is made."""
        with self._guard(kind.name):
            self.add(kind(*arguments))

    def before_training(self, scores: Row) -> None:
        self._on_each(lambda each: each.before_training(scores))

    def observe(self, row: Row, is_complete: bool) -> None:
        """An incomplete row is observed again after a resume, so the state to save is the one from before it."""
        self._held = None if is_complete else self.state()
        self._on_each(lambda each: each.observe(row))

    def state(self) -> dict[str, Any]:
        return self._held or self._stored | {each.name: state for each in self._all if (state := each.state())}

    def sync(self) -> None:
        self._on_each(lambda each: each.sync())

    def close(self) -> None:
        self._on_each(lambda each: each.close())

    def _on_each(self, act: Callable[[Observer], None]) -> None:
        for each in self._all:
            with self._guard(each.name):
                act(each)

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # rich exits on a broken pipe
            if name not in self._failed:
                self._failed.add(name)
                log.warning("cannot write %s (%s), but training goes on", name, error)
