"""`scaleguard report`."""

import re
import sys
from itertools import chain

import click

from ..errors import ScaleGuardError
from ..paths import local_path
from ..records.meta import DEFAULT_OUTPUT_DIR
from ..records.report import SEVERITIES, Severity


@click.command()
@click.argument("run", default=DEFAULT_OUTPUT_DIR)
@click.option("--json", is_flag=True, help="Print the report as JSON.")
@click.option("--html", metavar="FILE", help="Write it as a web page too.")
@click.option("--probe", metavar="FILE", help="Add the links that `probe --output` saved to the page.")
@click.option("--trace", metavar="FILE", help="Write the ranks' steps as a Chrome trace, for Perfetto.")
@click.option(
    "--steps", metavar="FIRST-LAST", help="The trace's steps, counted from 1. The default is the last 100."
)
@click.option(
    "--fail-on", type=click.Choice(SEVERITIES), help="Exit with 1 if a finding is this severe or worse."
)
def report(
    run: str,
    json: bool,
    html: str | None,
    probe: str | None,
    trace: str | None,
    steps: str | None,
    fail_on: Severity | None,
) -> None:
    """Diagnose a run from its records.

    RUN is a run folder, a folder of runs (the newest is taken), a ClearML task id or an offline session. The
    default is scaleguard_logs.
    """
    from msgspec.structs import replace

    from ..diagnose.stored import diagnose_folder
    from ..present.console import Console
    from ..present.terminal import print_report
    from ..storage.documents import read_document, to_json
    from .outputs import open_output, output_path
    from .sources import UnpackedRun, open_run

    if steps is not None and not trace:
        raise ScaleGuardError("--steps chooses the steps of a trace: add --trace FILE")
    if probe and not html:
        raise ScaleGuardError("--probe adds the link matrix to the page: add --html FILE")
    chosen = None if steps is None else _step_range(steps)
    page = output_path(html, filter(None, [run, probe, trace])) if html else None
    timeline = output_path(trace, [run]) if trace else None
    folder = open_run(run)
    analysed, result = diagnose_folder(folder)
    if isinstance(folder, UnpackedRun):
        result = replace(result, run_dir=run)
    written = []
    if page:
        from ..present.page import write_page
        from ..present.view import run_view
        from ..records.links import ProbeResult

        view = run_view(analysed, result, read_document(local_path(probe), ProbeResult) if probe else None)
        with open_output(page) as file:
            write_page(view, file)
        written.append(f"Page: {html}")
    if timeline:
        from ..present.trace import last_steps, select_steps, write_trace

        chosen = chosen or last_steps(folder.blocks(), analysed.world_size)
        rows = select_steps(folder.blocks(), chosen)
        first = next(rows)  # a range without records fails here, before the file is touched
        with open_output(timeline) as file:
            last = write_trace(folder.meta, chain([first], rows), file)
        written.append(f"Timeline of steps {first[0]:,} to {last:,}, for ui.perfetto.dev: {trace}")
    if json:
        sys.stdout.buffer.write(to_json(result))
    else:
        print_report(Console(sys.stdout), analysed, result, written)
    if fail_on and any(f.severity in SEVERITIES[SEVERITIES.index(fail_on) :] for f in result.findings):
        sys.exit(1)


def _step_range(text: str) -> range:
    match = re.fullmatch(r"(\d{0,18})\s*(?:([-:]|\.\.)\s*(\d{0,18}))?", text.strip())
    if not match or not (match[1] or match[3]):
        raise ScaleGuardError(f"--steps takes a range such as 200-300, 200- or 200, not {text!r}")
    first = max(int(match[1] or 1), 1)
    last = int(match[3] or sys.maxsize - 1) if match[2] else int(match[1])
    if last < first:
        raise ScaleGuardError(f"--steps {text} holds no step: steps count from 1, and the first comes first")
    return range(first, last + 1)
