"""Choosing a learning rate on the dev examples. The test has no say.

Every seed chooses for itself. The luck of the choice is then part of the spread between seeds, which `compare`'s
intervals cover. A rate chosen once for all seeds would pass for a difference between models.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from pretrain.errors import DivergedError, UserError
from pretrain.tasks.fine_tuner import FineTuner, Fit
from pretrain.tasks.results import rounded
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.task import Task

log = logging.getLogger(__name__)

_MOST_RATES = 6


@dataclass(frozen=True)
class Tuned:
    rate: float | None  # None if nothing was trained
    fit: Fit
    tried: dict[float, float | None]  # each rate's dev score, or None where it diverged

    def tuning(self) -> list[dict[str, float | None]]:
        return [{"learning_rate": rate, "dev": rounded(score)} for rate, score in sorted(self.tried.items())]


def metric_of(task: Task, settings: TaskSettings) -> str:
    if settings.metric and settings.metric not in task.metrics:
        raise UserError(f"--metric {settings.metric}: this task has {', '.join(task.metrics)}")
    return settings.metric or task.metrics[0]


def merit(metric: str, score: float | None) -> float:
    """Higher is better, and a score that is undefined is worst."""
    return -math.inf if score is None else -score if metric == "rmse" else score


def tune(tuner: FineTuner, seed: int, fit: Callable[[FineTuner, float, int], Fit] = FineTuner.fit) -> Tuned:
    """Collective. This seed's fine-tune, at the best rate if the settings ask for a choice.

    It tries --learning-rates. Without those it begins with the default rate, twice and four times that, and doubles
    or halves further for as long as the rate at that end is the best.
    """
    settings, metric = tuner.settings, metric_of(tuner.task, tuner.settings)
    if not settings.tunes:
        rate = settings.learning_rate or tuner.default_rate
        return Tuned(rate if tuner.steps else None, fit(tuner, rate, seed), {})
    tried: dict[float, float | None] = {}
    best: list[Tuned] = []

    def leads(rate: float) -> bool:
        return all(merit(metric, tried[rate]) > merit(metric, score) for each, score in tried.items() if each != rate)

    def attempt(rate: float) -> None:
        try:
            done = fit(tuner, rate, seed)
        except DivergedError:
            tried[rate] = None
            log.info("Seed     %d at rate %g diverges", seed, rate)
            return
        tried[rate] = tuner.task.scores(tuner.outcomes(done.predictions, "dev"))[metric]
        log.info("Seed     %d at rate %g: dev %s %s", seed, rate, metric, rounded(tried[rate]))
        if not best or leads(rate):
            best[:] = [Tuned(rate, done, tried)]

    for rate in dict.fromkeys(settings.learning_rates or [tuner.default_rate * factor for factor in (1, 2, 4)]):
        attempt(rate)
    for end, factor in ((max, 2), (min, 0.5)):
        while not settings.learning_rates and len(tried) < _MOST_RATES and leads(end(tried)):
            attempt(end(tried) * factor)
    if not best:
        raise DivergedError("fine-tuning diverges at every rate: name lower --learning-rates")
    if len(tried) > 2 and (leads(min(tried)) or leads(max(tried))):
        log.warning("the best rate, %g, is at the end of those tried: go further with --learning-rates", best[0].rate)
    return best[0]
