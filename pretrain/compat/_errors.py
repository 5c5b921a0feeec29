"""Errors of the types that ORTTrainer programs catch, and warnings that point at the program's own line."""

import inspect
import warnings

from pretrain.errors import UserError


class Refused(UserError, ValueError):
    """ONNX Runtime supported this setting, and this package does not."""


def require(condition: object, message: str) -> None:
    """An `assert` that `python -O` keeps."""
    if not condition:
        raise AssertionError(message)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("pretrain."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
