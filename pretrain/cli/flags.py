"""Flags from a settings class. argparse only splits the words; the class checks them."""

import argparse
import difflib
import typing
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

import pretrain
from pretrain.cli import COMMANDS, Help
from pretrain.config.settings import flag
from pretrain.config.yaml_files import read_config, recipes
from pretrain.errors import UserError

S = TypeVar("S", bound=BaseModel)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse(kind: type[S], argv: Sequence[str], prog: str = "", positional: str | None = None) -> S:
    """Flags override --config. `positional` names a field that is given without a flag, such as a run's folder."""
    parser = _parser(kind, prog, positional)
    words = [_hyphenated(word) for word in argv]
    if "--help" in words or "-h" in words:
        raise Help(parser.format_help())
    if "--version" in words:
        raise Help(pretrain.__version__)
    namespace, unknown = parser.parse_known_args(words)
    if unknown:
        word = unknown[0].partition("=")[0]
        known = [flag(name) for name in kind.model_fields] if word.startswith("-") else COMMANDS
        raise UserError(f"unknown {'flag' if word.startswith('-') else 'argument'} {word}{_suggest(word, known)}")

    given = vars(namespace)
    source = given.pop("config", None)
    from_file = read_config(source) if source else {}
    for name, value in from_file.items():
        if name not in kind.model_fields:
            raise UserError(f"{source}: unknown setting {name}{_suggest(name, list(kind.model_fields))}")
        if value == "???" and name not in given:  # a recipe's way to say that it cannot run without this flag
            raise UserError(f"--config {source} needs {flag(name)}")
        if _is_list(kind.model_fields[name]) and not isinstance(value, list):
            from_file[name] = [] if value is None else [value]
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


def _parser(kind: type[BaseModel], prog: str, positional: str | None) -> _Parser:
    command = f"python -m pretrain {prog}".strip()
    parser = _Parser(
        prog=command,
        usage=f"{command} {f'{positional.upper()} ' if positional else ''}[flags]",
        description=kind.__doc__,
        epilog=None if prog else f"Other commands, each with its own --help: {', '.join(COMMANDS)}.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # or a new flag could break a script that abbreviates an old one
    )
    shipped = f", or a recipe: {', '.join(recipes())}" if "optimizer" in kind.model_fields else ""
    parser.add_argument("--config", metavar="FILE", help=f"A YAML file of these settings{shipped}. Flags override it.")
    groups: dict[type, Any] = {kind: parser}
    for name, field in kind.model_fields.items():
        shown = field.default not in (None, ()) and field.default is not False and not field.is_required()
        text = (field.description or "").replace("%", "%%") + (f" Default: {field.default}." if shown else "")
        if name == positional:
            parser.add_argument(name, metavar=name.upper(), help=text)
            continue
        owner = next(base for base in kind.__mro__ if name in vars(base).get("__annotations__", {}))
        if owner not in groups:
            groups[owner] = parser.add_argument_group((owner.__doc__ or "").splitlines()[0].rstrip("."))
        types = [field.annotation, *typing.get_args(field.annotation)]
        choices = next((typing.get_args(each) for each in types if typing.get_origin(each) is Literal), ())
        options: dict[str, Any] = {"metavar": "|".join(choices) or "VALUE"}
        if bool in types:
            options = {"action": argparse.BooleanOptionalAction}
        elif _is_list(field):
            options |= {"nargs": "+", "action": "extend"}
        groups[owner].add_argument(flag(name), help=text, **options)
        if name == "precision":
            for each in choices:
                groups[owner].add_argument(
                    f"--{each}", action="store_const", dest=name, const=each, help=f"--precision {each}"
                )
    return parser


def _is_list(field: FieldInfo) -> bool:
    return typing.get_origin(field.annotation) is tuple


def _hyphenated(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _suggest(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"; did you mean {close[0]}?" if close else "; see --help"
