"""`scaleguard forecast`."""

import sys
from pathlib import Path
from typing import Any

import click

from ..records.meta import DEFAULT_OUTPUT_DIR


@click.command()
@click.argument("run", required=False)
@click.option("--ranks", metavar="SIZES", help="World sizes: 2,4,8. 4+4+8 is one size, on three hosts.")
@click.option("--bandwidth", metavar="RATE", help="Between hosts: 1Gbit, 94 Mbits/sec, 1.2GB/s.")
@click.option(
    "--line-rate", is_flag=True, help="--bandwidth is Ethernet's rating, so take off 6% of framing."
)
@click.option("--latency", metavar="TIME", help="One way, between hosts: 50us, 0.2ms.")
@click.option("--probe", metavar="FILE", help="Take the links from `scaleguard probe --output`.")
@click.option("--ranks-per-host", metavar="N", help="8, or 4+4+8. By default as in the run or probe.")
@click.option("--cores-per-host", type=float, metavar="N", help="By default those that the run could use.")
@click.option("--local-bandwidth", metavar="RATE", help="Between the ranks of one host.")
@click.option(
    "--servers", type=int, metavar="K", help="Hosts for parameter servers. By default one a worker host."
)
@click.option("--step-ms", type=float, metavar="MS", help="Without a run: one rank's step time.")
@click.option("--samples-per-s", type=float, metavar="N", help="Without a run: one rank's throughput.")
@click.option("--gradient-size", metavar="SIZE", help="What one reduction moves: 102MB.")
@click.option("--batch-size", type=int, metavar="N", help="Per rank.")
@click.option("--accumulation", type=int, metavar="N", help="Steps for each reduction.")
@click.option("--spread", metavar="SHARE", help="The standard deviation of step time: 5%.")
@click.option(
    "--target-efficiency", metavar="SHARE", default="90%", show_default=True, help="What the advice aims for."
)
@click.option("--json", is_flag=True, help="Print the forecast as JSON.")
def forecast(run: str | None, ranks: str | None, json: bool, **given: Any) -> None:
    """Predict step time, throughput and efficiency at other world sizes.

    RUN may be a run of one process, or a folder of runs, of which all of the newest one's job count. Leave
    it out to give plain numbers.
    """
    from ..present.console import Console
    from ..present.forecast_table import print_forecast
    from ..scaling.forecast import forecast_scaling
    from ..storage.documents import to_json
    from .sources import open_runs

    has_numbers = given["step_ms"] is not None or given["samples_per_s"] is not None
    if run is None and not has_numbers and Path(DEFAULT_OUTPUT_DIR).is_dir():
        run = DEFAULT_OUTPUT_DIR
    result = forecast_scaling(None if run is None else open_runs(run), ranks, **given)
    if json:
        sys.stdout.buffer.write(to_json(result))
    else:
        print_forecast(Console(sys.stdout), result)
