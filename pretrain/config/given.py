"""A command's checked settings from what a user gave, as flags or as keywords, on top of a --config file."""

from collections.abc import Mapping
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from pretrain.config.hints import unknown_names
from pretrain.config.settings import flag
from pretrain.config.yaml_files import read_config
from pretrain.errors import UserError

S = TypeVar("S", bound=BaseModel)


def settings_from(kind: type[S], given: dict[str, Any], source: str | None) -> S:
    """`given` overrides the file or recipe `source`."""
    from_file = read_config(source) if source else {}
    check_names(kind, from_file, str(source))
    from_file, given = with_lists(kind, from_file), with_lists(kind, given)
    for pair in getattr(kind, "alternatives", ()):
        if given.keys() & pair:
            from_file = {name: value for name, value in from_file.items() if name not in pair}
    try:
        return kind.model_validate(from_file | given)
    except ValidationError as error:
        name = "".join(map(str, error.errors()[0]["loc"][:1]))
        raise refusal(
            error, name and (f"{source}: {name}" if name in from_file.keys() - given else flag(name))
        ) from None


def check_names(kind: type[BaseModel], values: Mapping[str, Any], source: str) -> None:
    if unknown := [name for name in values if name not in kind.model_fields]:
        raise UserError(f"{source}: {unknown_names('setting', unknown, kind.model_fields)}")


def refusal(error: ValidationError, setting: str) -> UserError:
    """One line for the first problem. `setting` says where the value stood, or is empty if several do not fit."""
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if problem["type"] == "missing":
        return UserError(f"{setting} is required")
    shown = "" if problem["type"] == "too_long" else f" {problem['input']}"
    return UserError(f"{setting}{shown}: {message}" if setting else message)


def is_list(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is tuple


def with_lists(kind: type[BaseModel], values: Mapping[str, Any]) -> dict[str, Any]:
    """One value may stand for a list of one."""
    single = [
        name for name, value in values.items() if is_list(kind.model_fields[name]) and not isinstance(value, list)
    ]
    return {**values, **{name: [] if values[name] is None else [values[name]] for name in single}}
