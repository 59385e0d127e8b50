"""Stacked bars of the phases: where each rank's step goes."""

from collections.abc import Mapping, Sequence

from ...records.report import Report
from ..groups import RankGroup, blamed
from . import style
from .style import Figure, Plotly

# A narrower segment has no room for its name.
MIN_LABELLED_SHARE = 0.07
WAIT_PATTERN = {
    "shape": "/",
    "bgcolor": "rgba(154,160,166,0.16)",
    "fgcolor": "rgba(154,160,166,0.5)",
    "size": 7,
}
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
    figure = stacked_phases(
        [style.row_label(group) for group in groups],
        [group.phases_ms for group in groups],
        [finding.phase if finding else common.phase if common else None for finding in findings],
    )
    notes = [(row, f"◀ {style.literal(finding.rule)}") for row, finding in enumerate(findings) if finding]
    if common:
        notes = [(len(groups) // 2, style.literal(common.rule) + "<br>(whole job)" * (report.world_size > 1))]
    figure["layout"]["annotations"] = [
        {
            "text": f"<b>{text}</b>",
            "x": sum(ms or 0 for ms in groups[row].phases_ms.values()),
            "y": (len(groups) - 1) / 2 if common else row,
            "xanchor": "left",
            "xshift": 4,
            "showarrow": False,
            "font": {"color": style.ALARM},
        }
        for row, text in notes
    ]
    caption = "Means per step."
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
        marker: Plotly = {"color": style.PHASE_COLOURS[phase], "line": {"width": 0}}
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
        if phase == "wait":  # the page shows through the hatching, so its text is the page's
            marker["pattern"] = WAIT_PATTERN
            del data[-1]["textfont"]["color"]
    layout = style.layout(
        style.rows_height(len(rows)),
        barmode="stack",
        bargap=0.2,
        xaxis=style.axis("milliseconds a step", rangemode="tozero"),
        yaxis=style.label_axis(labels),
        shapes=[
            _outline(at, row, phase)
            for at, (row, phase) in enumerate(zip(rows, marked, strict=True))
            if phase in style.STACK_ORDER
        ],
    )
    return {"data": data, "layout": layout}


def _outline(at: int, row: Mapping[str, float | None], phase: str) -> Plotly:
    start = sum(row.get(earlier) or 0 for earlier in style.STACK_ORDER[: style.STACK_ORDER.index(phase)])
    return {
        "type": "rect",
        "x0": start,
        "x1": start + (row.get(phase) or 0),
        "y0": at - 0.44,
        "y1": at + 0.44,
        "line": {"color": style.ALARM, "width": 3},
    }
