"""`scaleguard report`."""

import contextlib
import re
import sys
from collections.abc import Iterator
from enum import Enum
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from ..errors import ScaleGuardError
from ..records.meta import DEFAULT_OUTPUT_DIR

if TYPE_CHECKING:
    from ..storage.reader import RunFolder


class Level(str, Enum):
    info = "info"
    warning = "warning"
    critical = "critical"


def report(
    run: Annotated[
        str,
        typer.Argument(
            help="A run folder, a folder of runs (the newest), a ClearML task id or an offline session."
        ),
    ] = DEFAULT_OUTPUT_DIR,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as a web page too.")] = None,
    probe: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Add the links that `probe --output` saved to the page."),
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the ranks' steps as a Chrome trace, for Perfetto."),
    ] = None,
    steps: Annotated[
        str | None,
        typer.Option(
            metavar="FIRST-LAST", help="The trace's steps, counted from 1. The default is the last 100."
        ),
    ] = None,
    fail_on: Annotated[
        Level | None, typer.Option(help="Exit with 1 if a finding is this severe or worse.")
    ] = None,
) -> None:
    """Diagnose a run from its records."""
    from msgspec.structs import replace

    from ..diagnose.stored import diagnose_folder
    from ..present.terminal import open_console, print_report
    from ..records.report import SEVERITIES
    from ..storage.documents import read_document, to_json
    from .sources import UnpackedRun, open_run

    if steps is not None and not trace:
        raise ScaleGuardError("--steps chooses the steps of a trace: add --trace FILE")
    if probe and not html:
        raise ScaleGuardError("--probe adds the link matrix to the page: add --html FILE")
    chosen = None if steps is None else _step_range(steps)
    folder = open_run(run)
    analysed, result = diagnose_folder(folder)
    if isinstance(folder, UnpackedRun):
        result = replace(result, run_dir=run)
    written = []
    if html:
        from ..present.page import write_page
        from ..present.view import run_view
        from ..records.links import ProbeResult

        view = run_view(analysed, result, read_document(probe.expanduser(), ProbeResult) if probe else None)
        with _output(html, folder) as file:
            write_page(view, file)
        written.append(f"Page: {html}")
    if trace:
        from ..present.trace import last_steps, select_steps, write_trace

        chosen = chosen or last_steps(folder.blocks(), analysed.world_size)
        rows = select_steps(folder.blocks(), chosen)
        first = next(rows)  # a range without records fails here, before the file is touched
        with _output(trace, folder) as file:
            last = write_trace(folder.meta, chain([first], rows), file)
        written.append(f"Timeline of steps {first[0]:,} to {last:,}, for ui.perfetto.dev: {trace}")
    if json:
        sys.stdout.buffer.write(to_json(result))
    else:
        print_report(open_console(sys.stdout), result, written)
    if fail_on and any(f.severity in SEVERITIES[SEVERITIES.index(fail_on.value) :] for f in result.findings):
        raise typer.Exit(1)


def _step_range(text: str) -> range:
    match = re.fullmatch(r"(\d{0,18})\s*(?:([-:]|\.\.)\s*(\d{0,18}))?", text.strip())
    if not match or not (match[1] or match[3]):
        raise ScaleGuardError(f"--steps takes a range such as 200-300, 200- or 200, not {text!r}")
    first = max(int(match[1] or 1), 1)
    last = int(match[3] or sys.maxsize - 1) if match[2] else int(match[1])
    if last < first:
        raise ScaleGuardError(f"--steps {text} holds no step: steps count from 1, and the first comes first")
    return range(first, last + 1)


@contextlib.contextmanager
def _output(path: Path, folder: "RunFolder") -> Iterator[IO[bytes]]:
    from ..storage.writer import META_FILE, REPORT_FILE

    path = path.expanduser()
    try:
        own = path.name in (META_FILE, REPORT_FILE) or path.match("steps-*.bin")
        if own and path.parent.resolve() == folder.path.resolve():
            raise ScaleGuardError(f"{path} is one of the run's own files: choose another name")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            yield file
    except OSError as error:
        raise ScaleGuardError(f"cannot write {path}: {error.strerror}") from None
