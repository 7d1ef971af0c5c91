"""Command-line options made from a settings class, so that each is declared once."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from inde.server.settings import S, load_settings

_ARGUMENT = "model"


def with_options(kind: type[S]) -> Callable[[Callable[[S], None]], Callable[..., None]]:
    def decorate(run: Callable[[S], None]) -> Callable[..., None]:
        def command(**options: Any) -> None:
            given = {name: value for name, value in options.items() if value not in (None, False, [])}
            run(load_settings(kind, given))

        # A command's own options come before those that it inherits.
        names = dict.fromkeys(name for base in kind.__mro__ for name in vars(base).get("__annotations__", ()))
        parameters = [
            _parameter(name, kind.model_fields[name]) for name in names if name in kind.model_fields
        ]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__name__, command.__doc__ = run.__name__, run.__doc__
        return command

    return decorate


def _parameter(name: str, field: FieldInfo) -> Parameter:
    """Values stay strings here; the settings class parses them, whichever way they come."""
    origin = get_origin(field.annotation)
    kind: Any = bool if field.annotation is bool else list[str] | None if origin is list else str | None
    meaning = field.description or ""
    if not field.is_required() and field.default not in (None, False, [], "auto"):
        meaning += f" [default: {field.default}]"
    if name == _ARGUMENT:
        info = typer.Argument(help=meaning)
    else:
        metavar = "|".join(get_args(field.annotation)) if origin is Literal else "VALUE"
        info = typer.Option(
            f"--{name.replace('_', '-')}", help=meaning, metavar=None if kind is bool else metavar
        )
    default = False if kind is bool else None
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info])
