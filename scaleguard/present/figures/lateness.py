"""A heat map of lateness by rank over time, which tells a fixed straggler from a rotating one."""

from collections.abc import Sequence

import numpy as np

from ...analyse.run import Run
from ..groups import RankGroup
from ..mesh import MIN_SCALE_SHARE
from . import style
from .style import Figure

# The colour scale ends at this quantile of the worst lateness, so that one stall does not make the rest pale.
SCALE_QUANTILE = 0.95


def lateness_figure(run: Run, groups: Sequence[RankGroup]) -> Figure | None:
    timeline = run.timeline
    has_peers = run.world_size > (len(run.mesh.stages) or 1)
    if not has_peers or not len(timeline) or not run.recorded.all():
        return None
    late_ms = np.array([timeline.late_ms[:, group.ranks].max(axis=1) for group in groups])
    worst = np.sort(late_ms.max(axis=0))
    top_ms = max(float(worst[int(SCALE_QUANTILE * (len(worst) - 1))]), MIN_SCALE_SHARE * (run.step_ms or 0))
    heat = {
        "type": "heatmap",
        # One more edge than columns. Steps are counted from 1.
        "x": (np.r_[timeline.first_step, max(run.steps, timeline.first_step[-1] + 1)] + 0.5).tolist(),
        "y": list(range(len(groups))),
        "z": style.rounded(late_ms),
        "zmin": 0,
        "zmax": round(top_ms, 3),
        "ygap": 2,
        "colorscale": style.HEAT,
        "colorbar": style.colour_bar("ms late"),
        "hovertemplate": "%{y}<br>step %{x:,.0f}: %{z:,.1f} ms late<extra></extra>",
    }
    caption = "Own work beyond the peers' pace. "
    caption += "A stripe is a fixed straggler; colour on all rows is ranks taking turns."
    if len(groups) < run.world_size:
        caption += " A row shows its latest rank."
    return Figure(
        key="lateness",
        title="Who is late, and when",
        caption=caption,
        data=[heat],
        layout=style.layout(
            style.rows_height(len(groups)),
            xaxis=style.step_axis(run.steps - timeline.first_step[0], showgrid=False),
            yaxis=style.label_axis([style.row_label(group) for group in groups]),
        ),
    )
