"""Checked settings from what a user gave, as flags or as keywords, on top of a --config file."""

from collections.abc import Mapping
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from pretrain.config.hints import unknown_names
from pretrain.config.recipe_flags import under_flags
from pretrain.config.settings import flag
from pretrain.config.yaml_files import read_config
from pretrain.errors import UserError

S = TypeVar("S", bound=BaseModel)


def settings_from(kind: type[S], given: dict[str, Any], source: str | None) -> S:
    """`given` overrides the file or recipe `source`."""
    from_file = read_config(source, "conventions" in kind.model_fields) if source else {}
    if unknown := [name for name in from_file if name not in kind.model_fields]:
        raise UserError(f"{source}: {unknown_names('setting', unknown, kind.model_fields)}")
    for name, value in from_file.items():
        if value == "???" and name not in given:  # a recipe's way to say that it cannot run without this flag
            raise UserError(f"--config {source} needs {flag(name)}")
    from_file, given = _with_lists(kind, from_file), _with_lists(kind, given)
    if source and "phases" in kind.model_fields and "phases" not in given:
        from_file = under_flags(from_file, given, source)
    for pair in getattr(kind, "alternatives", ()):
        if given.keys() & pair:
            from_file = {name: value for name, value in from_file.items() if name not in pair}
    try:
        return kind.model_validate(from_file | given)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if not problem["loc"]:
            raise UserError(message) from None
        name = str(problem["loc"][0])
        if problem["type"] == "missing":
            raise UserError(f"{flag(name)} is required") from None
        where = flag(name) if name in given else f"{source}: {name}"
        raise UserError(f"{where} {problem['input']}: {message}") from None


def is_list(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is tuple


def _with_lists(kind: type[BaseModel], values: Mapping[str, Any]) -> dict[str, Any]:
    """One value may stand for a list of one."""
    single = [
        name for name, value in values.items() if is_list(kind.model_fields[name]) and not isinstance(value, list)
    ]
    return {**values, **{name: [] if values[name] is None else [values[name]] for name in single}}
