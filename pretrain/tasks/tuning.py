"""Choosing a learning rate on the dev examples. The test examples play no part in it.

Every seed chooses its own rate. The noise of that choice is then part of the variance between seeds, which `compare`'s
intervals cover. With one rate for all seeds, that noise would look like a difference between models.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from pretrain.errors import DivergedError
from pretrain.tasks.fine_tuner import FineTuner, Fit
from pretrain.tasks.results import rounded

log = logging.getLogger(__name__)

_MOST_RATES = 6


@dataclass(frozen=True)
class Tuned:
    rate: float | None  # None if nothing was trained
    fit: Fit
    tried: dict[float, float | None]  # each rate's dev score, or None where it diverged

    def tuning(self) -> list[dict[str, float | None]]:
        return [{"learning_rate": rate, "dev": rounded(score)} for rate, score in sorted(self.tried.items())]


def tune(tuner: FineTuner, seed: int, fit: Callable[[FineTuner, float, int], Fit] = FineTuner.fit) -> Tuned:
    """Collective. This seed's fine-tune, at the best rate if the settings ask for a choice.

    It tries --learning-rates. Without those it begins with the default rate, twice and four times that, and doubles
    or halves further for as long as the rate at that end is the best.
    """
    settings, metric = tuner.settings, tuner.metric
    if not settings.tunes:
        rate = settings.learning_rate or tuner.default_rate
        return Tuned(rate if tuner.steps else None, fit(tuner, rate, seed), {})
    tried: dict[float, float | None] = {}
    best: Tuned | None = None

    def leads(rate: float) -> bool:
        return all(metric.merit(tried[rate]) > metric.merit(score) for each, score in tried.items() if each != rate)

    def attempt(rate: float) -> None:
        nonlocal best
        try:
            done = fit(tuner, rate, seed)
        except DivergedError:
            tried[rate] = None
            log.info("Seed     %d at rate %g diverges", seed, rate)
            return
        tried[rate] = metric.compute(tuner.statistics(done, "dev"))
        log.info("Seed     %d at rate %g: dev %s %s", seed, rate, metric.name, rounded(tried[rate]))
        if not best or leads(rate):
            best = Tuned(rate, done, tried)

    for rate in dict.fromkeys(settings.learning_rates or [tuner.default_rate * factor for factor in (1, 2, 4)]):
        attempt(rate)
    for end, factor in ((max, 2), (min, 0.5)):
        while not settings.learning_rates and len(tried) < _MOST_RATES and leads(end(tried)):
            attempt(end(tried) * factor)
    if not best:
        raise DivergedError("fine-tuning diverges at every rate: name lower --learning-rates")
    if len(tried) > 2 and (leads(min(tried)) or leads(max(tried))):
        log.warning("the best rate, %g, is at the end of those tried: go further with --learning-rates", best.rate)
    return best
