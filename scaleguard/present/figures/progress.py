"""Throughput and efficiency over time, with each finding marked where it began and ended."""

import bisect
from typing import NamedTuple

import numpy as np

from ...analyse.run import Run
from ...records.report import Report
from ...records.steps import Array
from . import style
from .style import Figure, Plotly

MAX_MARKS = 3
SHADE = "rgba(224,84,27,0.1)"


class _Episode(NamedTuple):
    rule: str
    first_step: int
    last_step: int | None  # None while it lasts
    words: str


def progress_figure(run: Run, report: Report) -> Figure | None:
    timeline = run.timeline
    if not len(timeline):
        return None
    steps = (timeline.first_step + 1).tolist()
    step_ms = np.maximum(timeline.step_ms, 1e-9)
    if report.samples_per_s is None:
        name, values = "steps/s", 1000 / step_ms
    else:
        samples = timeline.over_ranks(timeline.samples * run.mesh.batch_shares) * run.world_size
        name, values = "samples/s", 1000 * samples / step_ms
    episodes = _episodes(report, steps[0])
    data = [_line(f"throughput, {name}", steps, values, style.LINE, ",.1f")]
    if episodes:
        data[0] |= _marks(episodes, steps, values)
    span = steps[-1] - steps[0]
    axes = {"xaxis": style.step_axis(span), "yaxis": style.axis(name, rangemode="tozero")}
    caption = "Warm-up is left out."
    if report.efficiency is not None and run.world_size > 1:
        efficiency = run.efficiency_of(timeline.phases_ms, timeline.steps.max(axis=1))
        data.append(_line("estimated efficiency", steps, efficiency, style.SECOND_LINE, ".0%"))
        # With an x axis for each panel, ClearML's comparison keeps the figure whole and overlays the tasks.
        data[-1] |= {"xaxis": "x2", "yaxis": "y2"}
        axes["xaxis2"] = axes["xaxis"] | {"anchor": "y2", "matches": "x"}
        axes["xaxis"] |= {"title": {"text": ""}, "showticklabels": False}
        axes["yaxis"]["domain"] = [0.42, 1]
        axes["yaxis2"] = style.axis(
            "efficiency", anchor="x2", domain=[0, 0.34], range=[0, 1.05], tickformat=".0%", dtick=0.5
        )
        caption += " Estimated efficiency is the step without lateness, comm and wait, over the real step."
    shades = [
        {
            "type": "rect",
            "x0": min(one.first_step, steps[-1]),
            "x1": min(one.last_step or steps[-1], steps[-1]),
        }
        | {"yref": "paper", "y0": 0, "y1": 1, "fillcolor": SHADE, "line": {"width": 0}, "layer": "below"}
        for one in episodes
        if one.first_step > steps[0] or one.last_step
    ]
    return Figure(
        key="progress",
        title="Throughput and efficiency over time",
        caption=caption,
        data=data,
        layout=style.layout(
            400 if len(data) > 1 else 260, showlegend=False, hovermode="x", shapes=shades, **axes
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


def _episodes(report: Report, first_drawn: int) -> list[_Episode]:
    """The warnings and worse, and the faults that have ended, in the order in which they began."""
    episodes = []
    for finding in [f for f, _ in report.problems if f.severity != "info" or f.until_step][:MAX_MARKS]:
        since, until = finding.since_step or 1, finding.until_step
        if finding.is_hang:
            since = finding.since_step or report.steps + 1
            words = f"at step {since:,}"
        elif until:
            words = f"steps {since:,} to {until:,}"
        else:
            words = f"from step {since:,}" if since > first_drawn else "from the start"
        episodes.append(_Episode(finding.rule, max(since, first_drawn), until, words))
    return sorted(episodes, key=lambda episode: episode.first_step)


def _marks(episodes: list[_Episode], steps: list[int], values: Array) -> Plotly:
    """Markers and labels for the episodes, as settings of the throughput trace.

    As part of the trace, they stay with it where ClearML overlays tasks. Separate labels would overlap on a
    phone, so all are shown together at the first change.
    """

    def point(step: int) -> int:
        return max(bisect.bisect_right(steps, step) - 1, 0)

    sizes, texts = [0] * len(steps), [""] * len(steps)
    for one in episodes:
        sizes[point(one.first_step)] = sizes[point(one.last_step or one.first_step)] = 9
    at = point(next((one.first_step for one in episodes if one.first_step > steps[0]), steps[0]))
    texts[at] = "<br>".join(
        f"<b>{style.literal(style.shortened(one.rule))}</b><br>{one.words}" for one in episodes
    )
    place = "bottom" if values[at] > values.max() / 2 else "top"
    place += " left" if at > len(steps) / 2 else " right"
    return {
        "mode": "lines+markers+text",
        "marker": {"size": sizes, "color": [style.ALARM] * len(steps), "opacity": 1, "line": {"width": 0}},
        "text": texts,
        "textposition": place,
        "textfont": {"color": style.ALARM},
        "cliponaxis": False,
    }
