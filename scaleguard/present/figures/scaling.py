"""Measured and forecast scaling against the ideal line."""

from collections.abc import Sequence
from typing import NamedTuple

from . import style
from .style import Figure, Plotly

# Sizes that span more than this factor get logarithmic axes, or the small ones would lie on top of each other.
MAX_LINEAR_SPAN = 16
MAX_TICKS = 12


class Point(NamedTuple):
    ranks: int
    value: float
    label: str = ""  # shown beside it
    name: str = ""  # shown on hover
    span: tuple[float, float] | None = None  # a forecast's lowest and highest


def scaling_figure(
    unit: str, caption: str, reference: Point, measured: Sequence[Point], forecast: Sequence[Point] = ()
) -> Figure:
    """The ideal line runs through `reference`."""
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
    scale = {"type": "log"} if sizes[-1] > MAX_LINEAR_SPAN * sizes[0] else {"rangemode": "tozero"}
    ticks = {"tickvals": sizes} if len(sizes) <= MAX_TICKS else {}
    return Figure(
        key="scaling",
        title="Scaling against the ideal",
        caption=caption,
        data=data,
        layout=style.layout(
            340, xaxis=style.axis("ranks", **scale, **ticks), yaxis=style.axis(unit, **scale)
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
        "textposition": "bottom right",
        "cliponaxis": False,
        "hovertext": [style.literal(point.name or name) for point in points],
        "hovertemplate": "%{hovertext}<br>%{x} ranks: %{y:,.4~r}<extra></extra>",
        "line": line,
    }
