"""Settings as YAML: users' files, a run's config.yaml and the shipped recipes."""

from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import yaml

from pretrain.config.recipe_names import find_recipe, one_phase, recipes
from pretrain.errors import UserError
from pretrain.store.files import write_text
from pretrain.store.migrations.runs import RUN_VERSION

_LARGEST, _LARGEST_OF_A_RUN = 1 << 20, 16 << 20  # a run's own file lists every --data argument in full
_LONGEST = 4096  # characters in one value, which is the most that a path can have
_DEEPEST = 20  # the C parser has no limit but its stack
_LEVELS = {yaml.MappingStartEvent: 1, yaml.SequenceStartEvent: 1, yaml.MappingEndEvent: -1, yaml.SequenceEndEvent: -1}


def read_config(name: str) -> dict[str, Any]:
    """The values of a file or a recipe, as text, under their field names."""
    path, phase = find_recipe(name) or (Path(name).expanduser(), None)
    if not path.is_file():
        raise UserError(f"--config {name} is neither a file nor a recipe ({', '.join(recipes())})")
    if (tree := _parse(path)) is None:
        raise UserError(f"{path} holds no settings")
    if not isinstance(tree, yaml.MappingNode):
        raise UserError(f"{path} must hold lines of the form `name: value`")

    values = _settings(tree, path, nested="phases")
    if phase:
        if phase > len(values.get("phases", ())):
            raise UserError(f"--config {name}: the recipe {path.stem} has no phase {phase}")
        return one_phase(values, phase)
    is_of_a_run = path.resolve().name == "config.yaml" and path.resolve().with_name("status.json").exists()
    if is_of_a_run and "format_version" in values and "output_dir" in values:
        values["output_dir"] = str(path.resolve().parent)  # the folder may have been moved or copied
    return values


def _parse(path: Path) -> yaml.Node | None:
    with path.open("rb") as file:
        text = file.read(_LARGEST_OF_A_RUN + 1)
    largest = _LARGEST_OF_A_RUN if text.startswith(b"format_version:") else _LARGEST
    too_large = f"over {largest >> 20} MB, too large to be a --config file"
    if len(text) > largest:
        raise UserError(f"{path} is {too_large}; many data files can be named by their folder or a glob")
    try:
        depths = accumulate(_LEVELS.get(type(event), 0) for event in yaml.parse(text, yaml.CSafeLoader))
        if any(depth > _DEEPEST for depth in depths):
            raise UserError(f"{path} is nested too deeply to be a --config file")
        tree: yaml.Node | None = yaml.compose(text, yaml.CSafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        problem += ", such as a tab or a backquote" * problem.endswith("cannot start any token")
        raise UserError(f"{path}{f', line {mark.line + 1}' if mark else ''}: {problem}") from None
    size, waiting = 0, [tree] if tree else []
    while waiting:
        node = waiting.pop()
        if (size := size + len(node.value)) > largest:  # an alias counts each time that it is used
            raise UserError(f"with its aliases written out, {path} is {too_large}")
        if isinstance(node, yaml.ScalarNode) and len(node.value) > _LONGEST:
            raise UserError(f"{path}, line {node.start_mark.line + 1}: a value has over {_LONGEST:,} characters")
        if isinstance(node, yaml.CollectionNode):
            waiting += chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
    return tree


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
    write_text(path, yaml.safe_dump({"format_version": RUN_VERSION, **values}, sort_keys=False, allow_unicode=True))
