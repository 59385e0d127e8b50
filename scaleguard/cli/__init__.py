"""The `scaleguard` command: one module for each subcommand. Heavy imports wait until a command runs."""

import sys
from typing import Annotated

import typer

from ..errors import ScaleGuardError
from ..records.wording import printable
from .compare import compare
from .explain import explain
from .forecast import forecast
from .probe import probe
from .report import report

# 1 is kept for a check that the user asked for and that failed, so that CI can tell the two apart.
BAD_INPUT = 2

app = typer.Typer(
    help="Says why a PyTorch job doesn't scale, whose fault it is, and what the fix would gain.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (report, compare, forecast, probe, explain):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"scaleguard {version('scaleguard')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="scaleguard")
    except ScaleGuardError as error:
        print(f"scaleguard: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
