"""Stacked bars of the phases: where each rank's step goes."""

from collections.abc import Mapping, Sequence

from ...records import wording
from ...records.report import Report
from ..groups import RankGroup, blamed
from . import style
from .style import Figure, Plotly

# A narrower segment has no room for its name.
MIN_LABELLED_SHARE = 0.07
# The hatching sets no colour, so that it matches the bar even where ClearML recolours bars by task.
WAIT_PATTERN = {"shape": "/", "size": 7, "solidity": 0.2}
OUTLINE_PX = 4
TEXT_COLOURS = dict.fromkeys(("data", "backward", "optimizer", "checkpoint", "other"), "#FFFFFF")


def phases_figure(report: Report, groups: Sequence[RankGroup]) -> Figure | None:
    if report.step_ms is None:
        return None
    culprits = blamed(report)
    findings = [culprits.get(group.ranks[0]) for group in groups]
    # Where the whole job is at fault, its phase is marked on every row.
    common = (
        None if culprits else next((f for f in report.findings if f.severity != "info" and f.phase), None)
    )
    # A hang's time is in no step, so it has no part of a bar.
    marks = [None if mark and mark.is_hang else mark for mark in (one or common for one in findings)]
    figure = stacked_phases(
        [style.row_label(group) for group in groups],
        [group.phases_ms for group in groups],
        [finding.phase if finding else None for finding in marks],
    )
    caption = "Means per step."
    if rules := dict.fromkeys(finding.rule for finding in marks if finding and finding.phase):
        caption += f" The outline marks {wording.listed(rules)}."
    if report.world_size > 1:
        caption += " comm is moving bytes; wait is standing idle until a later rank arrives."
    if len(groups) < report.world_size:
        caption += " Rows are hosts, with culprits and outliers apart."
    return Figure(key="phases", title="Where each rank's time goes", caption=caption, **figure)


def stacked_phases(
    labels: Sequence[str], rows: Sequence[Mapping[str, float | None]], marked: Sequence[str | None]
) -> Plotly:
    """`data` and `layout` for one bar per row, with each row's `marked` phase outlined."""
    longest_ms = max(sum(ms or 0 for ms in row.values()) for row in rows)
    data: list[Plotly] = []
    for phase in style.STACK_ORDER:
        values = [round(row.get(phase) or 0, 3) for row in rows]
        if not any(values):
            continue
        # The outline is part of the trace, since ClearML repeats a layout's shapes on other tasks' plots.
        # ClearML also recolours outlines, unless the bars' colours are a list.
        marker: Plotly = {
            "color": [style.PHASE_COLOURS[phase]] * len(rows),
            "line": {"color": style.ALARM, "width": [OUTLINE_PX * (mark == phase) for mark in marked]},
        }
        data.append(
            {
                "type": "bar",
                "orientation": "h",
                "name": phase,
                "x": values,
                "y": list(range(len(rows))),
                "marker": marker,
                "text": [phase if ms >= MIN_LABELLED_SHARE * longest_ms else "" for ms in values],
                "textposition": "inside",
                "textangle": 0,
                "insidetextanchor": "middle",
                "textfont": {"size": 11, "color": TEXT_COLOURS.get(phase, "#15181C")},
                "hovertext": list(labels),
                "hovertemplate": f"%{{hovertext}}<br>{phase}: %{{x:,.1f}} ms<extra></extra>",
            }
        )
        if phase == "wait":  # The hatching is transparent, so the label takes the page's text colour.
            marker["pattern"] = WAIT_PATTERN
            del data[-1]["textfont"]["color"]
    layout = style.layout(
        style.rows_height(len(rows)),
        barmode="stack",
        bargap=0.2,
        xaxis=style.axis("milliseconds a step", rangemode="tozero"),
        yaxis=style.label_axis(labels),
        # A name that does not fit its segment is left to the legend, and never shrunk.
        uniformtext={"mode": "hide", "minsize": 11},
    )
    return {"data": data, "layout": layout}
