"""`scaleguard top`."""

import click

from ..records.meta import DEFAULT_OUTPUT_DIR


@click.command()
@click.argument("run", default=DEFAULT_OUTPUT_DIR)
def top(run: str) -> None:
    """Follow a run in the terminal. Press q to leave.

    RUN is a run folder, or a folder of runs, whose newest is followed through restarts. The default is
    scaleguard_logs. Where the output is no terminal, one frame is printed.
    """
    from .following import follow
    from .sources import local_run

    follow(local_run(run))
