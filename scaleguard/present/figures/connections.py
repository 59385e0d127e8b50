"""The job's own connections, as the `slow-link` rule measured them during training."""

import contextlib

import msgspec
from msgspec import Struct, field

from ...records import wording
from ...records.report import Report
from . import style
from .style import Figure

# Where no host is blamed, the connections within this factor of the slowest are marked.
ALIKE = 1.5


class _Connection(Struct):
    source: str = field(name="from")
    to: str
    bits_per_s: float


def connections_figure(report: Report) -> Figure | None:
    finding = next((f for f in report.findings if "connections" in f.evidence), None)
    if finding is None:
        return None
    measured: list[_Connection] = []
    with contextlib.suppress(msgspec.ValidationError):  # Evidence is free-form, and may have been edited.
        measured = msgspec.convert(finding.evidence["connections"], list[_Connection])
    if not (shown := sorted(measured, key=lambda one: one.bits_per_s)[: style.MAX_LEGIBLE_ROWS]):
        return None
    hosts = {rank.host for rank in report.ranks if rank.rank in finding.ranks}
    slow = [
        bool({one.source, one.to} & hosts) if hosts else one.bits_per_s <= ALIKE * shown[0].bits_per_s
        for one in shown
    ]
    labels = [
        style.marked(style.literal(f"{style.shortened(one.source)} → {style.shortened(one.to)}"), marked)
        for one, marked in zip(shown, slow, strict=True)
    ]
    caption = "The speed of each connection while it had data to send, from the kernel's counters."
    if len(measured) > len(shown):
        caption += f" These are the slowest {len(shown)} of {len(measured):,}."
    bars = style.bars(
        "connections",
        [one.bits_per_s / 1e6 for one in shown],
        [style.ALARM if marked else style.MUTED for marked in slow],
        [wording.rate(one.bits_per_s) for one in shown],
    )
    return Figure(
        key="connections",
        title="The job's connections",
        caption=caption,
        data=[bars],
        layout=style.layout(
            style.rows_height(len(shown)) - 20,
            xaxis=style.axis("Mbit/s", rangemode="tozero"),
            yaxis=style.label_axis(labels),
        ),
    )
