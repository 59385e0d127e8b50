"""Forecasts from one process, and then measures the real job on 2, 3 and 4 hosts behind shaped links.

    python -m tests.benchmarks.forecast_accuracy [--others]

Prints the forecasts' table of docs/reference/accuracy.md, and exits with 1 if the errors pass their limits.
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import dataclass

from scaleguard.records import wording
from scaleguard.scaling.forecast import forecast_scaling
from tests.benchmarks.layered_jobs import Shape, probe, train
from tests.support.hosts import namespace_hosts, why_no_hosts
from tests.support.ranks import run_ranks

MAX_MEDIAN_ERROR, MAX_ERROR = 0.05, 0.15
RATES = (100e6, 300e6, 1e9)
SHAPES = {
    # Many small layers: backward hides part of the transfer, and step times vary.
    Shape("deep", (256,) * 13, (4.0,) * 12, spread=0.05): (2, 3, 4),
    # One large layer: one bucket, nothing hidden, and little compute beside it.
    Shape("wide", (1024, 1024, 16), (20.0, 0.0)): (2, 3, 4),
}
OTHER_SHAPES = {
    # No sleeps. Two ranks are all that get a core each.
    Shape("computing", (512,) * 5, (0.0,) * 4, batch=1024): (2,),
    # Backward's time does not follow the bytes: it lies in the first layers, and they in the last.
    Shape("top-heavy", (64, 64, 64, 512, 1024), (22.0, 22.0, 2.0, 2.0)): (2, 4),
}
# A job is timed for about this long, within these numbers of steps.
TIMED_MS, MIN_STEPS, MAX_STEPS = 4000, 12, 40
SOURCES = ("probe", "line rate", "typed")


@dataclass(frozen=True)
class Row:
    shape: str
    rate: float
    hosts: int
    measured_ms: float
    forecast_ms: dict[str, float]  # by the source of the network
    in_range: bool

    def error(self, source):
        return self.forecast_ms[source] / self.measured_ms - 1


def measure(shapes):
    probes = {}
    for rate in RATES:
        with namespace_hosts(2, rate) as hosts:
            probes[rate] = run_ranks(probe, 2, hosts=hosts, group=False)[0]
    for shape, sizes in shapes.items():
        with tempfile.TemporaryDirectory() as alone, tempfile.TemporaryDirectory() as together:
            run_ranks(train, 1, shape, MAX_STEPS, alone)
            for rate, size in ((rate, size) for rate in RATES for size in sizes):
                typed = {"bandwidth": f"{rate}bit"}
                networks = zip(
                    SOURCES, ({"probe": probes[rate]}, {**typed, "line_rate": True}, typed), strict=True
                )
                made = {name: forecast_scaling(alone, size, **given).forecasts[0] for name, given in networks}
                steps = min(max(round(TIMED_MS / made["probe"].step_ms), MIN_STEPS), MAX_STEPS)
                with namespace_hosts(size, rate) as hosts:
                    measured_ms = statistics.mean(run_ranks(train, size, shape, steps, together, hosts=hosts))
                low, high = made["probe"].range.step_ms
                forecast_ms = {name: forecast.step_ms for name, forecast in made.items()}
                yield Row(shape.name, rate, size, measured_ms, forecast_ms, low <= measured_ms <= high)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--others", action="store_true", help="real compute, and a top-heavy shape")
    others = parser.parse_args().others
    if reason := why_no_hosts():
        sys.exit(reason)
    print("| Model | Link | Hosts | Measured ms | Forecast ms | `--probe` | `--line-rate` | `--bandwidth` |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    rows = []
    for row in measure(OTHER_SHAPES if others else SHAPES):
        rows.append(row)
        cells = [row.shape, wording.rate(row.rate), str(row.hosts), f"{row.measured_ms:.0f}"]
        _print_row(*cells, f"{row.forecast_ms['probe']:.0f}", *(f"{row.error(s):+.1%}" for s in SOURCES))
    errors = [[abs(row.error(source)) for row in rows] for source in SOURCES]
    for title, over_rows in (("Median", statistics.median), ("Worst", max)):
        _print_row(f"**{title} error**", *[""] * 4, *(f"**{over_rows(column):.1%}**" for column in errors))
    print(f"\n{sum(row.in_range for row in rows)} of {len(rows)} jobs lie within the forecast's range.")
    # The last column takes a line rate for payload, as a user might. That error is not the model's.
    if not others and any(statistics.median(e) > MAX_MEDIAN_ERROR or max(e) > MAX_ERROR for e in errors[:2]):
        sys.exit(
            f"The limits are {MAX_MEDIAN_ERROR:.0%} for the median and {MAX_ERROR:.0%} for the worst error."
        )


def _print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
