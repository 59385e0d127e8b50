"""A heat map of each rank's own time, laid out as the mesh."""

import math
from collections.abc import Sequence

import numpy as np

from ...records.report import Report
from ..groups import blamed
from ..mesh import NO_RANK, grid_of
from . import style
from .style import Figure, Plotly

# Up to this many columns show the rank in each cell, and an axis has at most this many labels.
MAX_LABELLED_COLUMNS, MAX_TICKS = 16, 16
MAX_HEIGHT = 560


def mesh_figure(report: Report) -> Figure | None:
    if (grid := grid_of(report)) is None:
        return None
    culprits, ranks = blamed(report), grid.ranks.tolist()

    def described(rank: int, row: str, column: str) -> str:
        if rank == NO_RANK:
            return ""
        return style.literal(f"rank {rank} ({report.ranks[rank].host or 'no records'}): {row}, {column}")

    heat: Plotly = {
        "type": "heatmap",
        "z": style.rounded(np.where(grid.ranks == NO_RANK, np.nan, grid.own_ms[grid.ranks])),
        "zmin": round(grid.least_ms, 3),
        "zmax": round(grid.most_ms, 3),
        "hovertext": [
            [described(rank, row, column) for rank, column in zip(line, grid.columns, strict=True)]
            for line, row in zip(ranks, grid.rows, strict=True)
        ],
        "xgap": int(len(grid.columns) <= 8 * MAX_LABELLED_COLUMNS),
        "ygap": 1,
        "colorscale": style.HEAT,
        "colorbar": style.colour_bar("own ms"),
        "hovertemplate": "%{hovertext}<br>%{z:,.1f} ms of its own<extra></extra>",
    }
    if len(grid.columns) <= MAX_LABELLED_COLUMNS:
        labels = [
            ["" if one == NO_RANK else f"{'▶ ' * (one in culprits)}{one}" for one in line] for line in ranks
        ]
        heat |= {"text": labels, "texttemplate": "%{text}"}
    is_culprit = np.isin(grid.ranks, list(culprits))
    return Figure(
        key="mesh",
        title="The ranks on the mesh",
        caption=f"The mesh is {grid.title}. Each cell is a rank, coloured by its time outside comm and wait. "
        "A slow host, stage or group shows as a row, a column or a block.",
        data=[heat],
        layout=style.layout(
            min(style.rows_height(len(grid.rows)) + 20, MAX_HEIGHT),
            xaxis=_axis(grid.columns, is_culprit.sum(axis=0).tolist(), downwards=False),
            yaxis=_axis(grid.rows, is_culprit.sum(axis=1).tolist(), downwards=True),
        ),
    )


def _axis(names: Sequence[str], culprits: Sequence[int], downwards: bool) -> Plotly:
    """An axis with at most MAX_TICKS labels, including that of the row or column with the most culprits."""
    every, worst = math.ceil(len(names) / MAX_TICKS), int(np.argmax(culprits))
    places = list(range(worst % every, len(names), every))
    labels = [style.marked(style.literal(style.shortened(names[at])), culprits[at] > 0) for at in places]
    return style.label_axis(names, downwards=downwards) | {"tickvals": places, "ticktext": labels}
