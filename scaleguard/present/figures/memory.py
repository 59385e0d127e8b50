"""Memory over time: the rank that has grown the most, beside the median rank."""

import numpy as np

from ...analyse.run import Run
from ...records import wording
from ...records.report import Report
from . import style
from .style import Figure, Plotly

# By the name of its series, what each kind of memory is called and its colour.
KINDS = {
    "memory_bytes": ("process", style.LINE),
    "worker_memory_bytes": ("loader workers", style.THIRD_LINE),
    "gpu_memory_bytes": ("GPU", style.SECOND_LINE),
}


def memory_figure(run: Run, report: Report) -> Figure | None:
    blamed = [rank for f in report.findings if "grows" in f.evidence for rank in f.ranks]
    data: list[Plotly] = []
    changes = []
    for series, (kind, colour) in KINDS.items():
        readings = run.series.before_freeing(series)
        steps, values = readings["step"], readings[series]
        known = np.isfinite(values) & np.isfinite(steps) & (values > 0)
        if not len(ranks := np.flatnonzero(known.sum(axis=0) > 1)):
            continue
        first, last = known.argmax(axis=0), len(known) - 1 - known[::-1].argmax(axis=0)
        grown = values[last[ranks], ranks] - values[first[ranks], ranks]
        order = ranks[np.lexsort((grown, np.isin(ranks, blamed)))].tolist()
        sides = [(order[-1], kind, "solid"), (order[(len(order) - 1) // 2], f"{kind}, median rank", "dot")]
        for rank, name, dash in sides[: len(order)]:
            at = known[:, rank]
            data.append(
                {
                    "type": "scatter",
                    "mode": "lines",
                    "name": name,
                    "x": steps[at, rank].round().tolist(),
                    "y": values[at, rank].round().tolist(),
                    "line": {"color": colour, "width": 2, "dash": dash},
                    "hovertemplate": f"{kind} of rank {rank}<br>step %{{x:,d}}: %{{y:.3s}}B<extra></extra>",
                }
            )
        before, after = (wording.size(values[ends[order[-1]], order[-1]]) for ends in (first, last))
        changes.append(f"{kind} of rank {order[-1]}, {before} to {after}")
    if not data or not (span := max(trace["x"][-1] - trace["x"][0] for trace in data)):
        return None
    lead = "A solid line is the rank that grew the most" if run.world_size > 1 else "From first to last"
    return Figure(
        key="memory",
        title="Memory over time",
        caption=f"{lead}: {'; '.join(changes)}.",
        data=data,
        layout=style.layout(
            260,
            showlegend=True,
            xaxis=style.step_axis(span),
            yaxis=style.axis(rangemode="tozero", tickformat="~s", ticksuffix="B"),
        ),
    )
