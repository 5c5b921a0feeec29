"""A command as a call in someone else's program: its keywords, its result, and the global state that it restores."""

import gc
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Number
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from pretrain.config.given import S, settings_from
from pretrain.config.hints import unknown_names
from pretrain.errors import UserError
from pretrain.os_errors import in_words
from pretrain.parallel import Group, connect
from pretrain.parallel.interruption import interruptible
from pretrain.parallel.log_lines import LogLines

Model = str | os.PathLike[str]  # a run's folder, a checkpoint, a transformers folder or a hub name
Row = dict[str, Any]


class Result(BaseModel):
    """Where a command prints a JSON object, its keys are the attributes."""

    model_config = ConfigDict(frozen=True, extra="allow", use_attribute_docstrings=True, defer_build=True)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, as the command prints them."""
        return self.model_dump(mode="json", exclude_unset=True)

    def __repr_args__(self) -> Any:
        return [(name, value) for name, value in super().__repr_args__() if value is not None]


def from_keywords(kind: type[S], keywords: Mapping[str, Any]) -> S:
    return settings_from(kind, *given_keywords(kind, keywords))


def given_keywords(kind: type[BaseModel], keywords: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The values as text, not yet validated, and the name in `config`. A keyword that is None counts as not given."""
    known = ["config", *kind.model_fields]
    if unknown := [name for name in keywords if name not in known]:
        raise UserError(unknown_names("setting", unknown, known))
    given = {name: _as_text(name, value) for name, value in keywords.items() if value is not None}
    source = given.pop("config", None)
    if not isinstance(source, str | None):
        raise UserError("config names a YAML file or a recipe; to give a mapping of settings, unpack it with **")
    return given, source


def _as_text(name: str, value: Any) -> Any:
    """Keywords become the text of flags, so that both are validated alike and give the same stored run."""
    if isinstance(value, list | tuple | np.ndarray):
        return [_as_text(name, each) for each in value]
    if isinstance(value, Mapping):
        return {key: _as_text(name, each) for key, each in value.items()}
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str | Number | np.bool_):
        return str(value)
    if value is None:
        return None
    raise UserError(
        f"{name} has the type {type(value).__name__}: settings are numbers, names, paths and lists of those, "
        "so save data or a model first, and give its path"
    )


@contextmanager
def call() -> Iterator[Group]:
    """Collective. The job's ranks. Afterwards, logging and torch's global settings are as they were."""
    import torch

    from pretrain.model import stock_library

    def restore_determinism(mode: int) -> None:
        if mode != torch.get_deterministic_debug_mode():
            torch.set_deterministic_debug_mode(mode)

    group = connect()
    with ExitStack() as undo:
        undo.callback(torch.cuda.empty_cache)
        undo.callback(gc.collect)  # a job has reference cycles, and the next one of a sweep needs its memory
        undo.callback(stock_library.UNDO.close)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(restore_determinism, torch.get_deterministic_debug_mode())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.inference_mode(False))  # which also turns gradients on

        log = logging.getLogger("pretrain")
        if log.level == logging.NOTSET:
            undo.callback(log.setLevel, logging.NOTSET)
            log.setLevel(logging.WARNING if group.rank else logging.INFO)
        if not log.hasHandlers():
            log.addHandler(lines := LogLines(group))
            undo.callback(log.removeHandler, lines)
        if group.size == 1:  # other ranks could not be freed from their collectives
            group.interrupt = undo.enter_context(interruptible())
            undo.callback(setattr, group, "interrupt", None)
        try:
            yield group
        except OSError as error:
            raise UserError(in_words(error)) from error
