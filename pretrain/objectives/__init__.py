"""What a model is trained to do. `--objective NAME` is the `OBJECTIVE` of the module NAME here."""

import importlib
import pkgutil

from pretrain.config.data import PAIRS
from pretrain.errors import UserError
from pretrain.objectives.objective import Objective

__all__ = ["Objective", "objective_named"]


def objective_named(name: str) -> type[Objective]:
    files = [each.name for each in pkgutil.iter_modules(__path__)]
    modules = {each: importlib.import_module(f"{__name__}.{each}") for each in files}
    known: dict[str, type[Objective]] = {each: m.OBJECTIVE for each, m in modules.items() if hasattr(m, "OBJECTIVE")}
    known |= {each + PAIRS: kind for each, kind in known.items() if kind.takes_pairs}
    if name not in known:
        raise UserError(f"--objective {name}: should be {' or '.join(known)}")
    return known[name]
