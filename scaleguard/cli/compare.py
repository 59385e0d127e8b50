"""`scaleguard compare`."""

import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..errors import ScaleGuardError


def compare(
    runs: Annotated[list[str], typer.Argument(help="Two or more runs, or one folder of runs.")],
    json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as a web page too.")] = None,
    min_efficiency: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="Exit with 1 if a run's efficiency is below this: 80% or 0.8."),
    ] = None,
    max_slowdown: Annotated[
        str | None,
        typer.Option(
            metavar="SHARE", help="Exit with 1 if a run is slower than the smallest by more: 10% or 0.1."
        ),
    ] = None,
) -> None:
    """Measure scaling from two or more runs, and list what differs between them."""
    from ..present.comparison_table import print_comparison
    from ..present.terminal import open_console
    from ..scaling.compare import compare_runs
    from ..storage.documents import to_json
    from .sources import open_run

    floor, ceiling = _share("--min-efficiency", min_efficiency), _share("--max-slowdown", max_slowdown)
    # A lone argument can only be a folder of runs, which `open_run` would narrow to its newest.
    sources = runs if len(runs) == 1 else map(open_run, runs)
    comparison = compare_runs(sources, min_efficiency=floor, max_slowdown=ceiling)
    if html:
        from ..present.page import comparison_page

        try:
            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_text(comparison_page(comparison), encoding="utf-8", errors="replace")
        except OSError as error:
            raise ScaleGuardError(f"cannot write {html}: {error.strerror}") from None
    if json:
        sys.stdout.buffer.write(to_json(comparison))
    else:
        print_comparison(open_console(sys.stdout), comparison)
    if comparison.failures:
        raise typer.Exit(1)


def _share(option: str, text: str | None) -> float | None:
    if text is None:
        return None
    number, percent, rest = text.strip().partition("%")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if rest or not 0 <= value < math.inf:
        raise ScaleGuardError(f"{option} takes a share such as 80% or 0.8, not {text!r}")
    # 1.2 could be a ratio, a percentage or a share.
    if value > 1 and not percent:
        raise ScaleGuardError(f"{option} {text} is ambiguous: write a percentage with its sign, such as 20%")
    return value / 100 if percent else value
