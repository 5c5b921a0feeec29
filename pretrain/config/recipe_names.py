"""The shipped recipes, by name. NAME-phaseN is one phase of NAME, as a run of its own."""

import re
from itertools import accumulate
from pathlib import Path
from typing import Any

from pretrain.config.settings import ROTARY

RECIPES = Path(__file__).parent / "recipes"
_WARMUP_STEPS = 1000  # of a later phase that has none, since by itself it begins with new moments


def recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def find_recipe(name: str) -> tuple[Path, int | None] | None:
    """Its file, and the number of the phase if `name` has one. A file of this name comes before a recipe."""
    found = re.fullmatch(r"(.+?)(?:-phase([1-9]))?", name)
    if not found or found[1] not in recipes() or Path(name).is_file():
        return None
    return RECIPES / f"{found[1]}.yaml", int(found[2]) if found[2] else None


def one_phase(recipe: dict[str, Any], number: int) -> dict[str, Any]:
    """A later phase needs the model that the earlier ones have made."""
    values = dict(recipe)
    *earlier, own = (phases := values.pop("phases"))[:number]
    if earlier:
        del values["model"]
        values |= {name: each[name] for each in earlier for name in ROTARY if name in each} | {"init_from": "???"}
        values |= {} if any(name.startswith("warmup_") for name in own) else {"warmup_steps": _WARMUP_STEPS}
    if "learning_rate" not in own:  # it takes its part of the recipe's one linear decay
        ends = [0, *accumulate(int(each["max_steps"]) for each in phases)]
        first, last = (1 - end / ends[-1] for end in ends[number - 1 : number + 1])
        values |= {
            "learning_rate": f"{float(values['learning_rate']) * first:g}",
            "final_lr_ratio": f"{last / first:g}",
        }
    return values | dict(own)
