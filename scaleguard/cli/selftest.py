"""`scaleguard selftest`."""

import importlib.util
import sys

import click

from ..errors import ScaleGuardError


@click.command()
@click.option("--json", is_flag=True, help="Print the result as JSON.")
def selftest(json: bool) -> None:
    """Plant known faults on this machine's own devices, and check the measurements and the verdicts.

    The exit status is 0 only if every check passes.
    """
    if importlib.util.find_spec("torch") is None:
        raise ScaleGuardError("the self-test needs PyTorch: install the torch that your job uses")
    from ..present.console import Console
    from ..selftest.result import print_selftest
    from ..selftest.run import run_selftest
    from ..storage.documents import to_json

    result = run_selftest(lambda stage: print(f"scaleguard selftest: {stage}", file=sys.stderr, flush=True))
    if json:
        sys.stdout.buffer.write(to_json(result))
    else:
        print_selftest(Console(sys.stdout), result)
    sys.exit(0 if result.passed else 1)
