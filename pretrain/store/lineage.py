"""The models that a model derives from, the nearest first, under names that can be published."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from pretrain.errors import UserError
from pretrain.privacy import hub_name, public_name
from pretrain.store.checkpoints import RECORD, Checkpoint
from pretrain.store.files import write_json
from pretrain.store.locate import SavedModel, find_source

FILE = "lineage.json"
VERSION = 1
_MOST = 100  # folders can be replaced so that they name each other


class Ancestor(NamedTuple):
    name: str
    on_hub: bool


Lineage = tuple[Ancestor, ...]


def lineage_from(parent: SavedModel, most: int = _MOST) -> Lineage:
    """That of a model which starts from `parent`."""
    if name := hub_name(os.path.abspath(parent.location) if os.path.exists(parent.location) else parent.location):
        return (Ancestor(name, on_hub=True),)
    return (Ancestor(public_name(parent.location), on_hub=False), *(lineage_of(parent, most - 1) if most else ()))


def lineage_of(model: SavedModel, most: int = _MOST) -> Lineage:
    if not model.record:
        return _read(Path(model.location, FILE))
    if (stored := model.record["history"].get("lineage")) is not None:
        return tuple(Ancestor(*each) for each in stored)
    # Before version 3 a run stored only --init-from, so its parent is asked if it is still there.
    parent = model.record["settings"]["init_from"]
    return lineage_from(_opened(parent), most) if parent else ()


def exported_lineage(source: SavedModel) -> Lineage:
    """A copy of a model that was made here has its lineage. A copy of any other derives from that one."""
    is_ours = source.record or Path(source.location, FILE).is_file()
    return lineage_of(source) if is_ours else lineage_from(source)


def write_lineage(folder: Path, lineage: Lineage) -> None:
    write_json(folder / FILE, {"version": VERSION, "derives_from": [each._asdict() for each in lineage]})


def _opened(name: str) -> SavedModel:
    with contextlib.suppress(UserError, OSError):
        if Path(name, RECORD).exists():  # only its record is needed, so its weights are not verified
            return SavedModel(name, Checkpoint.open(Path(name), verify=False).record)
        return find_source(name, only_finished=True)
    return SavedModel(name)


def _read(path: Path) -> Lineage:
    """A file that is missing or damaged only leaves the lineage shorter."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        return TypeAdapter(Lineage).validate_python(json.loads(path.read_bytes())["derives_from"])
    return ()
