"""Measured and forecast scaling against the ideal line."""

from collections.abc import Sequence
from typing import NamedTuple

from ...analyse.run import Run
from ...records import wording
from ...scaling.forecast import Forecast, forecast_run
from . import style
from .style import Figure, Plotly

# Sizes that span more than this factor get logarithmic axes, or the small ones would overlap.
MAX_LINEAR_SPAN = 16
MAX_TICKS = 12


class Point(NamedTuple):
    ranks: int
    value: float
    label: str = ""  # shown beside it
    name: str = ""  # shown on hover
    span: tuple[float, float] | None = None  # a forecast's lowest and highest


def forecast_figure(run: Run) -> Figure | None:
    """Shows this run beside the forecast for nearby sizes, if it has measured its network."""
    forecast = forecast_run(
        run, sorted({max(run.world_size * 2**times // 8, 1) for times in range(7)}), with_remedies=False
    )
    if forecast is None or not run.step_ms:
        return None
    work = run.samples_per_s * run.step_ms / run.world_size if run.samples_per_s else 1000
    return scaling_figure(
        "samples/s" if run.samples_per_s else "batches/s",
        "The forecast keeps this run's batch per rank and network, and gives each rank a device of its own. "
        "The ranks of a host share its cores. Percentages are efficiency.",
        Point(1, work / forecast.one_rank_step_ms),
        [Point(run.world_size, work * run.world_size / run.step_ms, name="this run")],
        forecast_points(forecast, work),
    )


def forecast_points(forecast: Forecast, work: float) -> list[Point]:
    """The forecast as points to plot. `work` is one rank's throughput if a step took one millisecond."""
    return [
        Point(
            one.ranks,
            work * one.ranks / one.step_ms,
            wording.percent(one.efficiency),
            span=(work * one.ranks / max(one.range.step_ms), work * one.ranks / min(one.range.step_ms)),
        )
        for one in forecast.forecasts
    ]


def scaling_figure(
    unit: str, caption: str, reference: Point, measured: Sequence[Point], forecast: Sequence[Point] = ()
) -> Figure:
    """Plots measured and forecast throughput by ranks, with the ideal line through `reference`."""
    measured = sorted(measured, key=lambda point: point.ranks)
    sizes = sorted({point.ranks for point in (*measured, *forecast)})
    ideal = [Point(ranks, reference.value * ranks / reference.ranks) for ranks in sizes]
    data = [_trace("ideal", ideal, "lines", {"color": style.MUTED, "dash": "dot", "width": 1.5})]
    if forecast:
        spans = [point.span or (point.value, point.value) for point in forecast]
        data.append(
            {
                "type": "scatter",
                "name": "forecast range",
                "mode": "none",
                "x": [point.ranks for point in (*forecast, *reversed(forecast))],
                "y": [round(low, 3) for low, _ in spans] + [round(high, 3) for _, high in reversed(spans)],
                "fill": "toself",
                "fillcolor": "rgba(47,143,212,0.16)",
                "hoverinfo": "skip",
            }
        )
        data.append(_trace("forecast", forecast, "lines+markers+text", {"color": style.LINE, "dash": "dash"}))
        data[-1]["marker"] = {"symbol": "circle-open", "size": 7}
    # A line through runs of equal size would zigzag.
    joined = len({point.ranks for point in measured}) == len(measured) > 1
    data.append(_trace("measured", measured, "lines+" * joined + "markers+text", {"color": style.LINE}))
    data[-1]["marker"] = {"size": 11, "color": style.LINE}
    scale: Plotly = {"rangemode": "tozero"}
    if wide := sizes[-1] > MAX_LINEAR_SPAN * sizes[0]:
        scale = {"type": "log"}
    rates = {"dtick": "D2", "tickformat": "~s"} if wide else {}
    ticks = {"tickvals": sizes} if len(sizes) <= MAX_TICKS else {}
    return Figure(
        key="scaling",
        title="Scaling against the ideal",
        caption=caption,
        data=data,
        layout=style.layout(
            340, xaxis=style.axis("ranks", **scale, **ticks), yaxis=style.axis(unit, **scale, **rates)
        ),
    )


def _trace(name: str, points: Sequence[Point], mode: str, line: Plotly) -> Plotly:
    return {
        "type": "scatter",
        "name": name,
        "mode": mode,
        "x": [point.ranks for point in points],
        "y": [round(point.value, 3) for point in points],
        "text": [style.literal(point.label) for point in points],
        "textposition": "top center",
        "cliponaxis": False,
        "hovertext": [style.literal(point.name or name) for point in points],
        "hovertemplate": "%{hovertext}<br>%{x} ranks: %{y:,.4~r}<extra></extra>",
        "line": line,
    }
