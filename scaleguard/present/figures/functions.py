"""Where each phase's time goes, by function, with the culprits beside their peers."""

from ...records import wording
from ...records.phases import PHASES
from ...records.report import FunctionTime, Report
from . import style
from .style import Figure

MAX_FUNCTIONS = 8
# A function with less than this share of the step would have no bar to see. The table still lists it.
MIN_SHARE = 0.01


def largest_functions(report: Report, limit: int) -> list[FunctionTime]:
    """The functions that take the most time on either side, in the report's order."""
    by_size = sorted(report.functions, key=lambda one: -max(one.ms, one.peers_ms or 0))
    return [one for one in report.functions if one in by_size[:limit]]


def functions_figure(report: Report) -> Figure | None:
    least_ms = MIN_SHARE * (report.step_ms or 0)
    shown = [
        one for one in largest_functions(report, MAX_FUNCTIONS) if max(one.ms, one.peers_ms or 0) >= least_ms
    ]
    if not shown:
        return None
    colours = [style.PHASE_COLOURS[one.phase] if one.phase in PHASES else style.MUTED for one in shown]
    sides = {"all ranks": ("", [one.ms for one in shown])}
    caption = "Means per step, from samples of the stack. The colour is the phase's."
    if report.function_ranks and any(one.peers_ms is not None for one in shown):
        culprits = wording.ranks(report.function_ranks)
        short = culprits if len(report.function_ranks) == 1 else "culprits"
        sides = {
            "culprits": (f"{short}: ", [one.ms for one in shown]),
            "peers": ("peers: ", [one.peers_ms or 0 for one in shown]),
        }
        caption += f" The upper bar is {culprits}, and the grey one the other ranks."
    longest_ms = max(ms for _, values in sides.values() for ms in values)
    data = [
        style.bars(name, values, colours, [whose + wording.milliseconds(ms) for ms in values], longest_ms)
        for name, (whose, values) in sides.items()
    ]
    for peers in data[1:]:
        peers["marker"]["color"] = [style.MUTED] * len(shown)
    labels = [style.literal(f"{style.shortened(one.function)} ({one.phase})") for one in shown]
    return Figure(
        key="functions",
        title="Where each phase's time goes, by function",
        caption=caption,
        data=data,
        layout=style.layout(
            90 + len(shown) * (12 + 17 * len(data)),
            barmode="group",
            bargap=0.25,
            xaxis=style.axis("milliseconds a step", rangemode="tozero"),
            yaxis=style.label_axis(labels),
        ),
    )
