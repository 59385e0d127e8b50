"""A job's attempts on one time line."""

from ...records.goodput import CAUSES, USEFUL, Goodput
from ...records.wording import duration, unit_of
from . import style
from .style import Figure, Plotly

# This is the order within an attempt's bar.
COLOURS = {
    "start_up": style.MUTED,
    USEFUL: style.LINE,
    "findings": style.PHASE_COLOURS["comm"],
    "checkpoints": style.PHASE_COLOURS["checkpoint"],
    "repeated": style.SECOND_LINE,
    "hangs": style.ALARM,
}


def attempts_figure(job: Goodput) -> Figure:
    """A time line of the job's attempts, with one row for each unless there are too many."""
    unit, unit_s = unit_of(job.wall_s)
    has_rows = len(job.attempts) <= style.MAX_LEGIBLE_ROWS
    labels = [f"{number}: {one.state}" for number, one in enumerate(job.attempts, 1)] if has_rows else [""]
    ends_s = [attempt.start_s for attempt in job.attempts]
    bars: list[Plotly] = []
    for part, colour in COLOURS.items():
        lengths_s, name = (
            [attempt.seconds[part] for attempt in job.attempts],
            CAUSES.get(part, "useful steps"),
        )
        if any(lengths_s):
            bars.append(
                {
                    "type": "bar",
                    "orientation": "h",
                    "name": name,
                    "base": [seconds / unit_s for seconds in ends_s],
                    "x": [seconds / unit_s for seconds in lengths_s],
                    "y": [at * has_rows for at in range(len(ends_s))],
                    "marker": {"color": colour},
                    "hovertext": [f"attempt {at}: {name} {duration(s)}" for at, s in enumerate(lengths_s, 1)],
                    "hoverinfo": "text",
                }
            )
        ends_s = [end + length for end, length in zip(ends_s, lengths_s, strict=True)]
    return Figure(
        key="attempts",
        title="The attempts over time",
        caption="Each bar lies where its attempt ran, and the space between bars is the gaps. Within a bar, "
        "each part is the sum over that attempt.",
        data=bars,
        layout=style.layout(
            style.rows_height(len(labels)) + 30,
            barmode="overlay",
            showlegend=True,
            xaxis=style.axis(f"time since the job began ({unit})", range=[0, job.wall_s / unit_s or 1]),
            yaxis=style.label_axis(labels),
        ),
    )
