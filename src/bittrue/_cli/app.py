"""The table of commands."""

from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand, TyperGroup, TyperOption

import bittrue
from bittrue._cli.commands import compare, demo, export, quantize, run, show, stats, targets, tune
from bittrue._cli.flags import with_flags

_COMMANDS = (
    quantize.quantize,
    tune.tune,
    compare.compare,
    stats.stats,
    show.show,
    export.export,
    run.run,
    targets.targets,
    demo.demo,
)


def _with_plain_switches(parameters: list[Any]) -> list[Any]:
    """Typer prints `<bool>` beside a switch, as if it took a value."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
    return parameters


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_plain_switches(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_plain_switches(super().get_params(ctx))


app = typer.Typer(cls=_Group, add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True)
for command in _COMMANDS:
    app.command(cls=_Command)(with_flags(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bittrue {bittrue.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Post-training quantization for ONNX, TFLite and PyTorch models, verified on the target's runtime.

    To try it, run `bittrue demo`. For your own model: `bittrue quantize model.onnx --data samples/ -o int8.onnx`.
    """
