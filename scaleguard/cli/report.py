"""`scaleguard report`."""

import sys
from enum import Enum
from typing import Annotated

import typer


class Level(str, Enum):
    info = "info"
    warning = "warning"
    critical = "critical"


def report(
    run: Annotated[str, typer.Argument(help="A run folder. A folder of runs gives the newest.")] = "scaleguard_logs",
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    fail_on: Annotated[Level | None, typer.Option(help="Exit with 1 if a finding is this severe or worse.")] = None,
) -> None:
    """Diagnose a run from its records."""
    from ..diagnose.stored import diagnose_folder
    from ..present.terminal import open_console, print_report
    from ..records.report import SEVERITIES
    from ..storage.documents import to_json
    from ..storage.reader import RunFolder

    _, result = diagnose_folder(RunFolder(run))
    if json:
        sys.stdout.buffer.write(to_json(result))
    else:
        print_report(open_console(sys.stdout), result)
    if fail_on and any(f.severity in SEVERITIES[SEVERITIES.index(fail_on.value) :] for f in result.findings):
        raise typer.Exit(1)
