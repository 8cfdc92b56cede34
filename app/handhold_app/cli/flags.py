"""Flags that follow from the definitions of the options and of the settings."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_origin

import typer

from handhold.options import OPTIONS
from handhold_app.engine.settings import Settings

_Command = TypeVar("_Command", bound=Callable[..., None])


def with_flags(*flags: inspect.Parameter) -> Callable[[_Command], _Command]:
    """Show typer `flags` in place of a command's last parameter, the `**` that receives their values."""

    def decorate(command: _Command) -> _Command:
        *own, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        return command

    return decorate


def option_flag(name: str, panel: str | None = None) -> inspect.Parameter:
    """The flag of one of `Options`. Its value is still to be checked by `parse_options`."""
    definition = OPTIONS[name]
    kind = {"integer": int, "number": float, "boolean": bool, "string": str}[str(definition.kind.schema()["type"])]
    return _flag(name, kind, definition.default, help=definition.description, rich_help_panel=panel)


def setting_flag(name: str, panel: str | None = None) -> inspect.Parameter:
    """The flag of one of `Settings`. Its value is None unless it is given, so that a variable can fill it."""
    field = Settings.model_fields[name]
    kind = str if get_origin(field.annotation) is tuple else field.annotation
    shown = str(field.default) if field.default else False
    return _flag(name, kind, None, help=field.description, show_default=shown, rich_help_panel=panel)


def _flag(name: str, kind: Any, default: object, **display: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(**display)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
