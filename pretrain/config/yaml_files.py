"""Settings as YAML: users' files, a run's config.yaml and the shipped recipes."""

from pathlib import Path
from typing import Any

import yaml

from pretrain.errors import UserError
from pretrain.store.files import write_text

VERSION = 2
_RECIPES = Path(__file__).parent / "recipes"
_LARGEST = 16 << 20


def recipes() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.yaml"))


def read_config(name: str, has_conventions: bool = True) -> dict[str, Any]:
    """The values of a file or a recipe, under their field names. A file of version 1 keeps the first conventions."""
    path = Path(name).expanduser()
    if not path.is_file():
        if name not in recipes():
            raise UserError(f"--config {name} is neither a file nor a recipe ({', '.join(recipes())})")
        path = _RECIPES / f"{name}.yaml"
    if path.stat().st_size > _LARGEST:
        raise UserError(f"{path} is over {_LARGEST >> 20} MB, too large to be a --config file")
    try:
        tree = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a --config file") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{path}{f', line {mark.line + 1}' if mark else ''}: {problem}") from None
    if tree is None:
        raise UserError(f"{path} holds no settings")
    if not isinstance(tree, yaml.MappingNode):
        raise UserError(f"{path} must hold lines of the form `name: value`")

    values = _settings(tree, path, nested="phases")
    if (version := values.pop("format_version", None)) not in (None, *map(str, range(1, VERSION + 1))):
        raise UserError(f"{path} has format_version {version}: it needs a newer release of pretrain")
    place = path.resolve().parent
    if version and path.resolve().name == "config.yaml" and (place / "status.json").exists() and "output_dir" in values:
        values["output_dir"] = str(place)  # a run is its folder, wherever that has been moved or copied
    return {"conventions": "1"} | values if version == "1" and has_conventions else values


def _settings(tree: yaml.MappingNode, path: Path, nested: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in tree.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{where}: this is not the name of a setting")
        name = key.value.lower().replace("-", "_").lstrip("_")
        if name in values:
            raise UserError(f"{where}: {key.value} is set twice")
        is_list = isinstance(value, yaml.SequenceNode)
        items = value.value if is_list else [value]
        if name == nested and not value.tag.endswith(":null"):
            if not is_list or not all(isinstance(item, yaml.MappingNode) for item in items):
                raise UserError(f"{where}: {nested} must be a list, of lines such as `- {{max_steps: 100}}`")
            values[name] = [_settings(item, path) for item in items]
            continue
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(f"{where}: settings are flat, but {key.value} holds others")
        # Values stay text, as flags are, and each field reads its own type: YAML would take 010 for eight.
        texts = [None if item.tag.endswith(":null") else item.value for item in items]
        values[name] = texts if is_list else texts[0]
    return values


def write_config(path: Path, values: dict[str, Any]) -> None:
    if values.get("phases"):  # a length beside theirs would scale them, and any phase that is added
        values = {name: value for name, value in values.items() if name != "max_steps"}
    write_text(path, yaml.safe_dump({"format_version": VERSION, **values}, sort_keys=False, allow_unicode=True))
