"""A forecast as the terminal shows it: verdict, sizes, schemes, remedies, assumptions."""

from ..records import wording
from ..scaling.prediction import Forecast
from .console import Console, TextTable

SCHEME_TITLES = {"all-reduce": "ring all-reduce", "parameter-server": "parameter servers", "byteps": "BytePS"}


def print_forecast(console: Console, forecast: Forecast) -> None:
    console.say(f"ScaleGuard: {forecast.verdict}", "bold")
    for table in (_sizes(forecast), _schemes(forecast), _remedies(forecast)):
        if table.rows:
            console.table(table)
    console.say("\nAssumptions:")
    for assumption in forecast.assumptions:
        console.say(f"- {assumption}")


def _sizes(forecast: Forecast) -> TextTable:
    columns = [
        "ranks",
        "hosts x ranks",
        "step ms (range)",
        "comm",
        "wait",
        "samples/s (range)",
        "efficiency (range)",
    ]
    table = TextTable("Ring all-reduce (DDP, Horovod)", [], columns)
    for size in forecast.forecasts:
        low, high = map(wording.percent, size.range.efficiency)
        table.add_row(
            f"{size.ranks:,}",
            size.layout,
            _with_range(size.step_ms, size.range.step_ms),
            _number(size.comm_ms),
            _number(size.wait_ms),
            _with_range(size.samples_per_s, size.range.samples_per_s),
            f"{wording.percent(size.efficiency)} ({low.rstrip('%')}-{high})",
        )
    return table


def _schemes(forecast: Forecast) -> TextTable:
    counted = forecast.forecasts[0].samples_per_s is not None
    title = f"{'Samples/s' if counted else 'Step ms'} and efficiency, by scheme"
    table = TextTable(title, [], ["ranks", *SCHEME_TITLES.values()])
    for size in (size for size in forecast.forecasts if size.hosts > 1):
        schemes = (size.schemes[name] for name in SCHEME_TITLES)
        cells = (
            f"{_number(s.samples_per_s or s.step_ms)} ({wording.percent(s.efficiency)})" for s in schemes
        )
        table.add_row(f"{size.ranks:,}", *cells)
    return table


def _remedies(forecast: Forecast) -> TextTable:
    target, no_use = forecast.target_efficiency, "out of reach"
    title = f"To reach {100 * target:g}% efficiency, any one of"
    table = TextTable(title, [], ["ranks", "batch per rank", "accumulation", "bandwidth", "16-bit gradients"])
    for size in forecast.forecasts:
        if remedies := size.to_reach_target:
            batch = f"{remedies.batch_factor:g} times" if remedies.batch_factor else no_use
            halved = remedies.efficiency_with_16_bit
            table.add_row(
                f"{size.ranks:,}",
                f"{remedies.batch_size:,}" if remedies.batch_size else batch,
                f"{remedies.accumulation:,} steps" if remedies.accumulation else no_use,
                wording.rate(remedies.bandwidth_bits_per_s) if remedies.bandwidth_bits_per_s else no_use,
                f"{'enough' if halved >= target else 'not enough'} ({wording.percent(halved)})",
            )
    return table


def _with_range(value: float | None, ends: tuple[float, float] | None) -> str:
    return (
        "-" if value is None or ends is None else f"{_number(value)} ({_number(ends[0])}-{_number(ends[1])})"
    )


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 0.995 or not value else 2}f}"
