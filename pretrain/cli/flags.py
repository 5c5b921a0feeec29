"""Flags and help from a settings class. argparse only splits the words; the class validates them."""

import argparse
import difflib
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from pydantic import BaseModel
from pydantic.fields import FieldInfo

import pretrain
from pretrain.cli import COMMANDS, Help
from pretrain.config.given import S, is_list, settings_from
from pretrain.config.hints import unknown_names
from pretrain.config.recipe_names import recipes
from pretrain.config.settings import flag
from pretrain.errors import UserError


@dataclass(frozen=True)
class Usage:
    """What the command line needs to know of a command, beside its settings class."""

    command: str = "train"
    positional: str = ""  # the field that is given without a flag, such as a run's folder
    common: str = ""  # the fields that --help shows, with spaces between. Default: all
    about: str = ""  # Default: the docstring of the settings class


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse(kind: type[S], argv: Sequence[str], usage: Usage = Usage()) -> S:
    """Flags override --config."""
    return settings_from(kind, *given_flags(kind, argv, usage))


def given_flags(kind: type[BaseModel], argv: Sequence[str], usage: Usage) -> tuple[dict[str, Any], str | None]:
    """The values that were typed, by field name and not yet validated, and the name after --config."""
    words = [_hyphenated(word) for word in argv]
    if {"-h", "--help", "--help-all"} & set(words):
        raise Help(_parser(kind, usage, brief=bool(usage.common) and "--help-all" not in words).format_help())
    if "--version" in words:
        raise Help(pretrain.__version__)
    namespace, unknown = _parser(kind, usage).parse_known_args(words)
    if unknown:
        raise UserError(_complaint(unknown, kind, usage))
    given = vars(namespace)
    source = given.pop("config", None)
    return given, source


def flag_fields(kind: type[BaseModel]) -> dict[str, FieldInfo]:
    """All fields but those that are for --config files only."""
    return {name: field for name, field in kind.model_fields.items() if field.json_schema_extra != {"flag": False}}


def section_of(kind: type[BaseModel], name: str) -> str:
    """The heading of a field in the help: the docstring of the base class that declares it."""
    owner = next(base for base in kind.__mro__ if name in vars(base).get("__annotations__", {}))
    return "options" if owner is kind else (owner.__doc__ or "").splitlines()[0].rstrip(".")


def help_of(field: FieldInfo) -> str:
    has_default = field.default not in (None, ()) and field.default is not False and not field.is_required()
    text = field.description or ""
    return text + (f" Default: {field.default}." if has_default and "Default:" not in text else "")


def choices_of(field: FieldInfo) -> tuple[str, ...]:
    types = [field.annotation, *typing.get_args(field.annotation)]
    return next((typing.get_args(each) for each in types if typing.get_origin(each) is Literal), ())


def _complaint(unknown: list[str], kind: type[BaseModel], usage: Usage) -> str:
    """The values that follow an unknown flag are in `unknown` too, and are not mentioned."""
    if not (flags := [word.partition("=")[0] for word in unknown if re.match(r"--?[^\W\d]", word)]):
        close = difflib.get_close_matches(unknown[0], COMMANDS, n=1) if usage.command == "train" else []
        return f"unknown argument {unknown[0]}; {f'did you mean {close[0]}?' if close else 'see --help'}"
    names = ["config", *flag_fields(kind)]
    names += ["fp16", "bf16", "fp32"] * ("precision" in names)
    names += [f"no_{name}" for name, field in kind.model_fields.items() if field.default is True]
    return unknown_names(
        "flag", flags, names, lambda name: f"{name.upper()} without a flag" if name == usage.positional else flag(name)
    )


def _parser(kind: type[BaseModel], usage: Usage, brief: bool = False) -> _Parser:
    """A `brief` one has only the common flags, for --help."""
    fields = flag_fields(kind)
    parser = _Parser(
        usage="pretrain [COMMAND]" if usage.command == "train" else f"pretrain {usage.command}",
        description=usage.about or kind.__doc__,
        epilog="These are the flags that most people need. --help-all shows all of them." if brief else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # or a new flag could break a script that abbreviates an old one
    )
    if name := usage.positional:
        field = fields.pop(name)
        parser.add_argument(name, metavar=name.upper(), help=help_of(field), nargs="+" if is_list(field) else None)
        parser.usage = f"{parser.usage} {name.upper()}{'...' if is_list(field) else ''}"
    parser.usage = f"{parser.usage} [flags]"
    shipped = f", or a recipe: {', '.join(recipes())}" if "optimizer" in fields else ""
    parser.add_argument("--config", metavar="FILE", help=f"A YAML file of these settings{shipped}. Flags override it.")
    sections: dict[str, Any] = {"options": parser}
    for name in usage.common.split() if brief else fields:
        heading = "options" if brief else section_of(kind, name)
        if heading not in sections:
            sections[heading] = parser.add_argument_group(heading)
        _add_flag(sections[heading], name, fields[name])
        if name == "precision" and not brief:
            for each in choices_of(fields[name]):
                sections[heading].add_argument(
                    f"--{each}", action="store_const", dest=name, const=each, help=f"--precision {each}"
                )
    return parser


def _add_flag(section: Any, name: str, field: FieldInfo) -> None:
    options: dict[str, Any] = {"metavar": "|".join(choices_of(field)) or "VALUE"}
    if bool in (field.annotation, *typing.get_args(field.annotation)):
        options = {"action": "store_true" if name.startswith("no_") else argparse.BooleanOptionalAction}
    elif is_list(field):
        options |= {"nargs": "+", "action": "extend"}
    section.add_argument(flag(name), help=help_of(field).replace("%", "%%"), **options)


def _hyphenated(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
