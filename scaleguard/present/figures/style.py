"""What all figures share: their type, the colours, the layout, and the escaping of text."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from ...records import wording
from ...records.steps import Array
from ..groups import RankGroup

Plotly = dict[str, Any]


class Figure(Struct, frozen=True, kw_only=True):
    key: str
    title: str  # the same throughout a run: ClearML replaces a plot by its name
    caption: str
    data: list[Plotly]
    layout: Plotly


# After the palettes of Okabe and Ito and of Paul Tol, in tones that show on white and on near-black.
# Input is green and compute is blue. Waiting is hatched, because it is the absence of work.
PHASE_COLOURS = {
    "data": "#009E73",
    "to_device": "#A8DDB5",
    "forward": "#56B4E9",
    "backward": "#0072B2",
    "optimizer": "#5A48D6",
    "callbacks": "#CC79A7",
    "validation": "#F0E442",
    "checkpoint": "#9C2A2A",
    "other": "#55595F",
    "comm": "#E69F00",
    "wait": "#9AA0A6",
}
# A rank's own work comes first, so that the culprit's bar is the one that reaches furthest before the wait.
STACK_ORDER = tuple(PHASE_COLOURS)
# These colours differ from those of all phases.
LINE, SECOND_LINE, THIRD_LINE, MUTED, ALARM = "#2F8FD4", "#A070D0", "#B08A4A", "#8A9096", "#E0541B"
GRID = "rgba(128,128,128,0.22)"
CLEAR = "rgba(0,0,0,0)"
# The scale starts almost transparent, so that it suits both light and dark pages.
HEAT = [[0, "rgba(138,144,150,0.12)"], [0.15, "rgba(224,84,27,0.2)"], [1, "rgba(224,84,27,1)"]]

MAX_NAME_LENGTH = 28
MAX_LEGIBLE_ROWS = 20
MAX_STEP_TICKS = 8


def literal(text: str) -> str:
    """`text` such that plotly, which reads some HTML and LaTeX, shows it as typed."""
    return html.escape(wording.printable(text), quote=False).replace("$", "&#36;")


def shortened(name: str) -> str:
    """Shortens a name in its middle, because the hosts of one cluster differ at the start or the end."""
    half = MAX_NAME_LENGTH // 2
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[:half]}…{name[1 - half :]}"


def rounded(values: Array) -> list[Any]:
    """Short numbers for JSON, with None for NaN."""
    values = np.round(np.asarray(values, float), 3)
    known = np.isfinite(values)
    return (values if known.all() else np.where(known, values.astype(object), None)).tolist()  # type: ignore[no-any-return,call-overload]


def axis(title: str = "", **more: Any) -> Plotly:
    return {
        "title": {"text": title, "standoff": 8},
        "gridcolor": GRID,
        "zerolinecolor": GRID,
        "automargin": True,
        **more,
    }


def step_axis(span: float, **more: Any) -> Plotly:
    """An axis over `span` steps. With no more ticks than steps, each tick is a whole number."""
    ticks = min(max(int(span), 1), MAX_STEP_TICKS)
    return axis("step", nticks=ticks, tickformat=",d", zeroline=False, **more)


def layout(height: int, **more: Any) -> Plotly:
    """The layout that all figures share. The page's theme gives the background and the colour of text."""
    return {
        "height": height,
        "margin": {"l": 10, "r": 16, "t": 28, "b": 10},
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        **more,
    }


def colour_bar(title: str) -> Plotly:
    return {"title": {"text": title, "side": "right"}, "thickness": 10, "outlinewidth": 0}


def marked(label: str, culprit: bool) -> str:
    """Marks a culprit's label, so that it stands out without relying on colour."""
    return f'<span style="color:{ALARM}"><b>▶ {label}</b></span>' if culprit else label


def row_label(group: RankGroup) -> str:
    return marked(literal(f"{group.name} ({shortened(group.host)})"), group.culprit)


def label_axis(labels: Sequence[str], *, downwards: bool = True) -> Plotly:
    """An axis with one tick for each label. Positions are numbers, since two labels may be equal."""
    ends = [-0.5, len(labels) - 0.5]
    return axis(
        tickmode="array",
        tickvals=list(range(len(labels))),
        ticktext=list(labels),
        range=ends[::-1] if downwards else ends,
        ticks="outside",
        tickcolor=CLEAR,
        showgrid=False,
        zeroline=False,
    )


def bars(
    name: str, values: Sequence[float], colours: Sequence[str], texts: Sequence[str], longest: float = 0
) -> Plotly:
    """One horizontal bar for each place of a `label_axis`. `longest` is the figure's longest other bar."""
    longest = max(longest, *values)
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "x": [round(value, 3) for value in values],
        "y": list(range(len(values))),
        "marker": {"color": list(colours)},
        "text": [literal(text) for text in texts],
        "textposition": ["inside" if value > longest / 2 else "outside" for value in values],
        "textangle": 0,
        "constraintext": "none",
        "cliponaxis": False,
        "showlegend": False,
        "hovertemplate": "%{y}<br>%{text}<extra></extra>",
    }


def rows_height(rows: int) -> int:
    """Pixels for a figure with a bar or a stripe for each row."""
    return 100 + rows * (40 if rows <= 4 else 28 if rows <= 12 else 21)
