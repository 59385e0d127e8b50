"""The `scaleguard` command: one module for each subcommand. Heavy imports wait until a command runs."""

import sys

import click

from ..errors import ScaleGuardError
from ..records.wording import printable
from .compare import compare
from .explain import explain
from .forecast import forecast
from .goodput import goodput
from .pipes import ignore_closed_pipes
from .probe import probe
from .report import report
from .run import run
from .scale import scale
from .selftest import selftest
from .top import top
from .tune import tune

# 1 is kept for a check that the user asked for and that failed, so that CI can tell the two apart.
BAD_INPUT = 2


@click.group(commands=[run, tune, scale, report, top, goodput, compare, forecast, probe, selftest, explain])
@click.version_option(package_name="scaleguard", message="scaleguard %(version)s", help="Print the version.")
def app() -> None:
    """Says why a PyTorch job doesn't scale, whose fault it is, and what the fix would gain."""


def main() -> None:
    ignore_closed_pipes()
    try:
        app(prog_name="scaleguard")
    except ScaleGuardError as error:
        print(f"scaleguard: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
