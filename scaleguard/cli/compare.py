"""`scaleguard compare`."""

import math
import sys

import click

from ..errors import ScaleGuardError


@click.command()
@click.argument("runs", nargs=-1, required=True)
@click.option("--json", is_flag=True, help="Print the comparison as JSON.")
@click.option("--html", metavar="FILE", help="Write it as a web page too.")
@click.option(
    "--min-efficiency", metavar="SHARE", help="Exit with 1 if a run's efficiency is below this: 80% or 0.8."
)
@click.option(
    "--max-slowdown",
    metavar="SHARE",
    help="Exit with 1 if a run is slower than the smallest by more: 10% or 0.1.",
)
def compare(
    runs: tuple[str, ...], json: bool, html: str | None, min_efficiency: str | None, max_slowdown: str | None
) -> None:
    """Measure scaling from two or more runs, and list what differs between them.

    RUNS are two or more runs, or one folder of runs.
    """
    from ..present.comparison_table import print_comparison
    from ..present.comparison_view import comparison_view
    from ..scaling.compare import compare_runs
    from .outputs import output_path, show
    from .sources import open_run

    floor, ceiling = (
        read_share("--min-efficiency", min_efficiency),
        read_share("--max-slowdown", max_slowdown),
    )
    page = output_path(html, runs) if html else None
    # A lone argument can only be a folder of runs, which `open_run` would narrow to its newest.
    sources = runs if len(runs) == 1 else map(open_run, runs)
    comparison = compare_runs(sources, min_efficiency=floor, max_slowdown=ceiling)
    show(comparison, print_comparison, comparison_view, json, page)
    if comparison.failures:
        sys.exit(1)


def read_share(option: str, text: str | None) -> float | None:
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
