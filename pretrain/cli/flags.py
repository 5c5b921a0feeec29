"""Flags from a settings class. argparse only splits the words; the class checks them."""

import argparse
import difflib
import re
import typing
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel
from pydantic.fields import FieldInfo

import pretrain
from pretrain.cli import COMMANDS, Help
from pretrain.config.given import is_list, settings_from
from pretrain.config.hints import unknown_names
from pretrain.config.settings import flag
from pretrain.config.yaml_files import recipes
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
        raise UserError(_complaint(unknown, kind, prog, positional))
    given = vars(namespace)
    source = given.pop("config", None)
    return settings_from(kind, given, source)


def _complaint(unknown: list[str], kind: type[BaseModel], prog: str, positional: str | None) -> str:
    """The values of an unknown flag are left over too, and need no word."""
    if not (flags := [word.partition("=")[0] for word in unknown if re.match(r"--?[^\W\d]", word)]):
        close = [] if prog else difflib.get_close_matches(unknown[0], COMMANDS, n=1)
        return f"unknown argument {unknown[0]}; {f'did you mean {close[0]}?' if close else 'see --help'}"
    names = ["config", *(name for name, field in kind.model_fields.items() if _is_flag(field))]
    names += ["fp16", "bf16", "fp32"] * ("precision" in names)
    names += [f"no_{name}" for name, field in kind.model_fields.items() if field.default is True]
    return unknown_names(
        "flag", flags, names, lambda name: f"{name.upper()} without a flag" if name == positional else flag(name)
    )


def _parser(kind: type[BaseModel], prog: str, positional: str | None) -> _Parser:
    usage, description = f"pretrain {prog} {f'{positional.upper()} ' if positional else ''}[flags]", kind.__doc__
    if positional and is_list(kind.model_fields[positional]):
        usage = usage.replace(" [flags]", "... [flags]")
    if not prog:
        lines = "".join(f"  {name:10}{purpose}\n" for name, purpose in COMMANDS.items())
        usage = "pretrain [COMMAND] [flags]"
        description = (
            f"Commands, each with its own --help:\n{lines}\nThe rest are the flags of train, which is the default."
        )
    parser = _Parser(
        prog=f"pretrain {prog}".strip(),
        usage=usage,
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # or a new flag could break a script that abbreviates an old one
    )
    shipped = f", or a recipe: {', '.join(recipes())}" if "optimizer" in kind.model_fields else ""
    parser.add_argument("--config", metavar="FILE", help=f"A YAML file of these settings{shipped}. Flags override it.")
    groups: dict[type, Any] = {kind: parser}
    for name, field in kind.model_fields.items():
        if not _is_flag(field):
            continue
        shown = field.default not in (None, ()) and field.default is not False and not field.is_required()
        text = (field.description or "").replace("%", "%%") + (f" Default: {field.default}." if shown else "")
        if name == positional:
            parser.add_argument(name, metavar=name.upper(), help=text, nargs="+" if is_list(field) else None)
            continue
        owner = next(base for base in kind.__mro__ if name in vars(base).get("__annotations__", {}))
        if owner not in groups:
            groups[owner] = parser.add_argument_group((owner.__doc__ or "").splitlines()[0].rstrip("."))
        types = [field.annotation, *typing.get_args(field.annotation)]
        choices = next((typing.get_args(each) for each in types if typing.get_origin(each) is Literal), ())
        options: dict[str, Any] = {"metavar": "|".join(choices) or "VALUE"}
        if bool in types:
            options = {"action": "store_true" if name.startswith("no_") else argparse.BooleanOptionalAction}
        elif is_list(field):
            options |= {"nargs": "+", "action": "extend"}
        groups[owner].add_argument(flag(name), help=text, **options)
        if name == "precision":
            for each in choices:
                groups[owner].add_argument(
                    f"--{each}", action="store_const", dest=name, const=each, help=f"--precision {each}"
                )
    return parser


def _is_flag(field: FieldInfo) -> bool:
    """The others are for --config files only."""
    return field.json_schema_extra != {"flag": False}


def _hyphenated(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
