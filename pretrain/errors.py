"""The errors that reach users as one line, without a traceback."""


class UserError(Exception):
    """Bad input or a bad environment. The message names the cause and, where there is one, the fix."""


class DivergedError(UserError):
    """Training cannot go on: its numbers are no longer finite."""
