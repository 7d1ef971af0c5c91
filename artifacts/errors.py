"""The error that every layer raises for a fault the user can mend."""

from collections.abc import Callable

from pydantic import ValidationError


class IndeError(Exception):
    """Its message names the cause and the mend; the command line prints it with no traceback."""


def first_fault(error: ValidationError, spell: Callable[[str], str] = str) -> str:
    """One line on the first invalid field, without the offending value."""
    fault = error.errors()[0]
    field = ".".join(map(str, fault["loc"]))
    message = fault["msg"].removeprefix("Value error, ")
    return f"{spell(field)}: {message}" if field else message
