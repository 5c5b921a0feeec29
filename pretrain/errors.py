"""The errors that reach users as one line, without a traceback."""

from pretrain.privacy import without_secrets


class UserError(Exception):
    """Bad input or a bad environment. The message names the cause and, where there is one, the fix."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class DivergedError(UserError):
    """Training cannot go on: its numbers are no longer finite."""


def first_line(error: BaseException) -> str:
    """Of the message. A line that ends in a colon is of no use without the next."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[: 1 + lines[0].endswith(":")])
