"""The time budget: the whole job's wall time, from the start of its process."""

from ...records import wording
from ...records.report import Report
from ...records.wording import duration
from . import style
from .style import Figure

COLOURS = {
    "steps": style.LINE,
    "validation": style.PHASE_COLOURS["validation"],
    "checkpoints": style.PHASE_COLOURS["checkpoint"],
}


def wall_time_figure(report: Report) -> Figure | None:
    parts = {name: seconds for name, seconds in report.wall_time_s.items() if seconds > 0}
    if not parts:
        return None
    total_s = sum(parts.values())
    texts = [f"{duration(seconds)}, {wording.percent(seconds / total_s)}" for seconds in parts.values()]
    colours = [COLOURS.get(name, style.MUTED) for name in parts]
    return Figure(
        key="wall-time",
        title="Where the job's wall time went",
        caption=f"Rank 0, over the {duration(total_s)} since its process started: "
        + ", ".join(f"{name} {duration(seconds)}" for name, seconds in parts.items())
        + ".",
        data=[style.bars("wall time", list(parts.values()), colours, texts)],
        layout=style.layout(
            80 + 24 * len(parts),
            xaxis=style.axis("seconds", rangemode="tozero"),
            yaxis=style.label_axis([style.literal(name) for name in parts]),
        ),
    )
