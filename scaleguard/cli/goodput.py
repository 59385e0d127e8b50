"""`scaleguard goodput`."""

import click

from ..records.meta import DEFAULT_OUTPUT_DIR


@click.command()
@click.argument("folder", default=DEFAULT_OUTPUT_DIR)
@click.option("--json", is_flag=True, help="Print the result as JSON.")
@click.option("--html", metavar="FILE", help="Write it as a web page too.")
def goodput(folder: str, json: bool, html: str | None) -> None:
    """Say what share of a job's wall time became training, over all its restarts.

    FOLDER is a folder of runs, whose newest job is taken, or one run of the job. The default is
    scaleguard_logs.
    """
    from ..goodput.folder import read_goodput
    from ..present.goodput import goodput_view, print_goodput
    from .outputs import output_path, show
    from .sources import local_run

    page = output_path(html, [folder]) if html else None
    show(read_goodput(local_run(folder)), print_goodput, goodput_view, json, page)
