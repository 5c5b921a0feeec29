"""What the parts of the time-to-loss benchmark pass each other."""

from dataclasses import dataclass

BASELINES = {"hf-bert": 2e-3, "hf-modernbert": 4e-3}  # where each sweep starts for `tiny`


@dataclass(frozen=True)
class Run:
    recipe: str
    model: str
    steps: int
    rate: float | None  # None leaves it to the recipe
    data: tuple[str, ...]
    batch: int
    length: int
    seed: int
    device: str
    timing: bool = False  # a short run that has the machine to itself, and is not scored


@dataclass(frozen=True)
class Point:
    steps: int
    tokens: int
    seconds: float | None  # None until the recipe has been timed alone
    loss: float
