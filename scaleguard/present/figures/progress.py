"""Throughput and efficiency over time, with each finding marked where it began."""

import numpy as np

from ...analyse.run import Run
from ...records import wording
from ...records.phases import COMM, WAIT
from ...records.report import Report
from ...records.steps import Array
from . import style
from .style import Figure, Plotly

# Marks closer than this share of the axis would overprint.
MIN_MARK_DISTANCE = 0.02
MAX_MARKS = 4


def progress_figure(run: Run, report: Report) -> Figure | None:
    timeline = run.timeline
    if not len(timeline):
        return None
    steps = (timeline.first_step + 1).tolist()
    step_ms = np.maximum(timeline.step_ms, 1e-9)
    if report.samples_per_s is None:
        name, values = "steps/s", 1000 / step_ms
    else:
        replicas = run.world_size / run.ranks_per_replica
        name, values = "samples/s", 1000 * timeline.over_ranks(timeline.samples) * replicas / step_ms
    data = [_line(f"throughput, {name}", steps, values, style.LINE, ",.1f")]
    axes = {"yaxis": style.axis(name, range=[0, round(float(values.max()) * 1.15, 3)])}
    if report.efficiency is not None and run.world_size > 1:
        lost_ms = timeline.over_ranks(timeline.phases_ms[..., COMM] + timeline.phases_ms[..., WAIT])
        data.append(_line("estimated efficiency", steps, 1 - lost_ms / step_ms, style.SECOND_LINE, ".0%"))
        data[-1]["yaxis"] = "y2"
        axes["yaxis"]["domain"] = [0.54, 1]
        axes["yaxis2"] = style.axis(
            "efficiency", domain=[0, 0.46], range=[0, 1.05], tickformat=".0%", dtick=0.25
        )
    shapes, annotations = _marks(run, report)
    caption = "Warm-up is left out."
    if len(data) > 1:
        caption += " Efficiency is an estimate: the share of the step that is neither comm nor wait."
    return Figure(
        key="progress",
        title="Throughput and efficiency over time",
        caption=caption,
        data=data,
        layout=style.layout(
            340 if len(data) > 1 else 240,
            xaxis=style.axis("step", anchor="y2" if len(data) > 1 else "y", zeroline=False),
            showlegend=False,
            hovermode="x",
            shapes=shapes,
            annotations=annotations,
            **axes,
        ),
    )


def _line(name: str, steps: list[int], values: Array, colour: str, number_format: str) -> Plotly:
    return {
        "type": "scatter",
        "mode": "lines" if len(steps) > 1 else "markers",
        "name": name,
        "x": steps,
        "y": style.rounded(values),
        "line": {"color": colour, "width": 2},
        "hovertemplate": f"%{{y:{number_format}}}<extra>{name}</extra>",
    }


def _marks(run: Run, report: Report) -> tuple[list[Plotly], list[Plotly]]:
    first = int(run.timeline.first_step[0]) + 1
    span = max(run.steps - first, 1)
    began: dict[int, list[str]] = {}
    for finding in [f for f, _ in report.problems if f.severity != "info"][:MAX_MARKS]:
        step = max(finding.since_step or (run.steps + 1 if finding.rule == "hang" else first), first)
        near = next((mark for mark in began if abs(mark - step) <= MIN_MARK_DISTANCE * span), step)
        began.setdefault(near, []).append(finding.rule)
    shapes, annotations = [], []
    for index, (step, rules) in enumerate(sorted(began.items())):
        line = {"color": style.ALARM, "width": 1.5, "dash": "dash"}
        shapes.append(
            {"type": "line", "x0": step, "x1": step, "yref": "paper", "y0": 0, "y1": 1, "line": line}
        )
        since = "the start" if step == first else f"step {step:,}"
        annotations.append(
            {
                "text": f"<b>{style.literal(wording.listed(dict.fromkeys(rules)))}</b> from {since}",
                "x": step,
                "xanchor": "right" if step - first > 0.7 * span else "left",
                "yref": "paper",
                "y": 1,
                "yanchor": "bottom",
                "yshift": -15 * index,
                "showarrow": False,
                "font": {"color": style.ALARM},
            }
        )
    return shapes, annotations
