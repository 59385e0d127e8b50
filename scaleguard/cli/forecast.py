"""`scaleguard forecast`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..records.meta import DEFAULT_OUTPUT_DIR


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def forecast(
    run: Annotated[
        str | None, typer.Argument(help="A run, even of one process. Leave it out to give plain numbers.")
    ] = None,
    ranks: Annotated[
        str | None, _option("SIZES", "World sizes: 2,4,8. 4+4+8 is one size, on three hosts.")
    ] = None,
    bandwidth: Annotated[str | None, _option("RATE", "Between hosts: 1Gbit, 94 Mbits/sec, 1.2GB/s.")] = None,
    line_rate: Annotated[
        bool, typer.Option("--line-rate", help="--bandwidth is Ethernet's rating, so take off 6% of framing.")
    ] = False,
    latency: Annotated[str | None, _option("TIME", "One way, between hosts: 50us, 0.2ms.")] = None,
    probe: Annotated[str | None, _option("FILE", "Take the links from `scaleguard probe --output`.")] = None,
    ranks_per_host: Annotated[
        str | None, _option("N", "8, or 4+4+8. By default as in the run or probe.")
    ] = None,
    local_bandwidth: Annotated[str | None, _option("RATE", "Between the ranks of one host.")] = None,
    servers: Annotated[
        int | None, _option("K", "Hosts for parameter servers. By default one a worker host.")
    ] = None,
    step_ms: Annotated[float | None, _option("MS", "Without a run: one rank's step time.")] = None,
    samples_per_s: Annotated[float | None, _option("N", "Without a run: one rank's throughput.")] = None,
    gradient_size: Annotated[str | None, _option("SIZE", "What one reduction moves: 102MB.")] = None,
    batch_size: Annotated[int | None, _option("N", "Per rank.")] = None,
    accumulation: Annotated[int | None, _option("N", "Steps for each reduction.")] = None,
    spread: Annotated[str | None, _option("SHARE", "The standard deviation of step time: 5%.")] = None,
    target_efficiency: Annotated[
        str, typer.Option(metavar="SHARE", help="What the advice aims for.")
    ] = "90%",
    json: Annotated[bool, typer.Option("--json", help="Print the forecast as JSON.")] = False,
) -> None:
    """Predict step time, throughput and efficiency at other world sizes."""
    from ..present.forecast_table import print_forecast
    from ..present.terminal import open_console
    from ..scaling.forecast import forecast_scaling
    from ..storage.documents import to_json
    from .sources import open_run

    if run is None and step_ms is None and samples_per_s is None and Path(DEFAULT_OUTPUT_DIR).is_dir():
        run = DEFAULT_OUTPUT_DIR
    result = forecast_scaling(
        None if run is None else open_run(run),
        ranks,
        bandwidth=bandwidth,
        line_rate=line_rate,
        latency=latency,
        probe=probe,
        ranks_per_host=ranks_per_host,
        local_bandwidth=local_bandwidth,
        servers=servers,
        step_ms=step_ms,
        samples_per_s=samples_per_s,
        gradient_size=gradient_size,
        batch_size=batch_size,
        accumulation=accumulation,
        spread=spread,
        target_efficiency=target_efficiency,
    )
    if json:
        sys.stdout.buffer.write(to_json(result))
    else:
        print_forecast(open_console(sys.stdout), result)
