"""Settings as YAML: users' files, a run's config.yaml and the shipped recipes."""

from pathlib import Path
from typing import Any

import yaml

from pretrain.errors import UserError
from pretrain.files import write_text

VERSION = 1
_RECIPES = Path(__file__).parent / "recipes"
_LARGEST = 16 << 20


def recipes() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.yaml"))


def read_config(name: str) -> dict[str, Any]:
    """The values of a file or a recipe, under their field names."""
    path = Path(name).expanduser()
    if not path.is_file():
        if name not in recipes():
            raise UserError(f"--config {name} is neither a file nor a recipe ({', '.join(recipes())})")
        path = _RECIPES / f"{name}.yaml"
    if path.stat().st_size > _LARGEST:
        raise UserError(f"{path} is over {_LARGEST >> 20} MB, too large to be a --config file")
    try:
        tree = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{path}{f', line {mark.line + 1}' if mark else ''}: {problem}") from None
    if tree is None:
        raise UserError(f"{path} holds no settings")
    if not isinstance(tree, yaml.MappingNode):
        raise UserError(f"{path} must hold lines of the form `name: value`")

    values: dict[str, Any] = {}
    for key, value in tree.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        field = str(key.value).lower().replace("-", "_").lstrip("_")
        if field in values:
            raise UserError(f"{where}: {key.value} is set twice")
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(f"{where}: settings are flat, but {key.value} holds others")
        # Values stay text, as flags are, and each field reads its own type: YAML would take 010 for eight.
        texts = [None if item.tag.endswith(":null") else item.value for item in items]
        values[field] = texts if isinstance(value, yaml.SequenceNode) else texts[0]
    if (version := values.pop("format_version", str(VERSION))) != str(VERSION):
        raise UserError(f"{path} has format_version {version}: it needs a newer release of pretrain")
    return values


def write_config(path: Path, values: dict[str, Any]) -> None:
    write_text(path, yaml.safe_dump({"format_version": VERSION, **values}, sort_keys=False, allow_unicode=True))
