"""A forecast as the terminal shows it: verdict, sizes, schemes, remedies, assumptions."""

from ..records import wording
from ..scaling.prediction import Forecast
from ..scaling.remedies import Remedies
from .console import Console, TextTable

SCHEME_TITLES = {"all-reduce": "ring all-reduce", "parameter-server": "parameter servers", "byteps": "BytePS"}
VISIBLE_MS = 0.05


def print_forecast(console: Console, forecast: Forecast) -> None:
    console.say(f"ScaleGuard: {forecast.verdict}", "bold")
    for table in (
        sizes_table(forecast, "Ring all-reduce (DDP, Horovod)"),
        _schemes(forecast),
        _remedies(forecast),
    ):
        if table.rows:
            console.table(table)
    console.say("\nAssumptions:")
    for assumption in forecast.assumptions:
        console.say(f"- {assumption}")


def sizes_table(forecast: Forecast, title: str) -> TextTable:
    crowded = any(size.crowding_ms >= VISIBLE_MS for size in forecast.forecasts)
    columns = [
        "ranks",
        "hosts x ranks",
        "step ms (range)",
        "comm",
        "wait",
        *["shared cores"] * crowded,
        "samples/s (range)",
        "efficiency (range)",
    ]
    table = TextTable(title, [], columns)
    for size in forecast.forecasts:
        low, high = map(wording.percent, size.range.efficiency)
        table.add_row(
            f"{size.ranks:,}",
            size.layout,
            _with_range(size.step_ms, size.range.step_ms),
            _number(size.comm_ms),
            _number(size.wait_ms),
            *[_number(size.crowding_ms)] * crowded,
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
    """The ways to reach the target efficiency, without those that the job cannot use or uses already."""
    target = forecast.target_efficiency
    rows = {
        size.ranks: _remedy_cells(size.to_reach_target, target)
        for size in forecast.forecasts
        if size.to_reach_target
    }
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    table = TextTable(f"To reach {100 * target:g}% efficiency, any one of", [], ["ranks", *columns])
    for ranks, cells in rows.items():
        table.add_row(f"{ranks:,}", *(cells.get(column, "-") for column in columns))
    return table


def _remedy_cells(remedies: Remedies, target: float) -> dict[str, str]:
    def outcome(efficiency: float) -> str:
        return f"{'enough' if efficiency >= target else 'not enough'} ({wording.percent(efficiency)})"

    no_use, rate, cells = "out of reach", remedies.bandwidth_bits_per_s, {}
    if remedies.efficiency_without_slow_ranks is not None:
        cells["fixing the slow ranks"] = outcome(remedies.efficiency_without_slow_ranks)
    batch = f"{remedies.batch_factor:g} times" if remedies.batch_factor else no_use
    cells["batch per rank"] = f"{remedies.batch_size:,}" if remedies.batch_size else batch
    if remedies.can_accumulate:
        cells["accumulation"] = f"{remedies.accumulation:,} steps" if remedies.accumulation else no_use
    cells["bandwidth"] = wording.rate(rate) if rate else no_use
    if remedies.efficiency_with_16_bit is not None:
        cells["16-bit gradients"] = outcome(remedies.efficiency_with_16_bit)
    return cells


def _with_range(value: float | None, ends: tuple[float, float] | None) -> str:
    return (
        "-" if value is None or ends is None else f"{_number(value)} ({_number(ends[0])}-{_number(ends[1])})"
    )


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 0.995 or not value else 2}f}"
