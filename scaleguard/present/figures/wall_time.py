"""The time budget: the whole job's wall time, from the start of its process."""

from ...records import wording
from ...records.report import Report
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


def unit_of(seconds: float) -> tuple[str, int]:
    """The unit that suits a time, and its length in seconds."""
    units = (("days", 86_400), ("h", 3600), ("min", 60))
    return next((unit for unit in units if seconds >= 2 * unit[1]), ("s", 1))


def duration(seconds: float) -> str:
    unit, length_s = unit_of(seconds)
    count = seconds / length_s
    return f"{count:,.{0 if count >= 9.95 else 1}f} {unit}"
