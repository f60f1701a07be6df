"""Give a command the flags that the table of options has for it."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from bittrue._cli.printing import Printer
from bittrue._options.option import Option
from bittrue._options.table import GROUPS

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx, .tflite or .pt2 model.")]
RunFile = Annotated[Path, typer.Argument(metavar="RUN.bittrue", help="A run file, as written by quantize --save.")]


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets a `printer`, its arguments, and as keywords only the options that the user gave."""

    @functools.wraps(command)
    def run(*, as_json: bool | None, quiet: bool | None, **values: Any) -> None:
        given = {name: value for name, value in values.items() if value not in (None, [])}
        command(Printer(bool(as_json), bool(quiet)), **given)

    arguments = [one for one in inspect.signature(command).parameters.values() if one.kind is one.POSITIONAL_OR_KEYWORD]
    flags = [
        _parameter(option, title)
        for title, group in GROUPS.items()
        for option in group
        if command.__name__ in option.commands
    ]
    parameters = [*arguments[1:], *flags]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run


def _parameter(option: Option, panel: str) -> inspect.Parameter:
    kind: Any = option.kind if option.metavar else bool
    flag = typer.Option(*option.flags or [option.flag], metavar=option.metavar, help=option.help, rich_help_panel=panel)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if option.required else None,
        annotation=Annotated[kind if option.required else kind | None, flag],
    )
