"""The probe's link matrix."""

from ...records import wording
from ...records.links import ProbeResult
from . import style
from .style import Figure

# Cells of a larger matrix have no room for their figures, which then show on hover.
MAX_LABELLED_ENDS = 8


def links_figure(probe: ProbeResult) -> Figure | None:
    """Shows the links between hosts, or those between ranks where there is only one host."""
    by_host = len(probe.hosts) > 1
    ends = {
        rank: (index, host.name) if by_host else (rank, f"rank {rank}")
        for index, host in enumerate(probe.hosts)
        for rank in host.ranks
    }
    slowest_first = sorted(probe.links, key=lambda link: link.bits_per_s)
    pairs = [
        (ends[a], ends[b], link) for link in slowest_first for a, b in [link.ranks] if a in ends and b in ends
    ]
    pairs = [(a, b, link) for a, b, link in pairs if a != b]
    if not pairs:
        return None
    measured = list(dict.fromkeys(end for a, b, _ in pairs for end in (a, b)))
    places = {end: place for place, end in enumerate(sorted(measured[: style.MAX_LEGIBLE_ROWS]))}
    shares: list[list[float | None]] = [[None] * len(places) for _ in places]
    rates, details = ([[""] * len(places) for _ in places] for _ in range(2))
    fastest = pairs[-1][2].bits_per_s
    for a, b, link in reversed(pairs):  # of several links between two hosts, the slowest stays
        if a in places and b in places:
            for row, column in ((places[a], places[b]), (places[b], places[a])):
                shares[row][column] = round(1 - link.bits_per_s / fastest, 3)
                rates[row][column] = rate = wording.rate(link.bits_per_s)
                details[row][column] = style.literal(f"{a[1]} ↔ {b[1]}: {rate}, {link.latency_us:,.0f} µs")
    blamed = {ends.get(rank) for f in probe.findings if f.severity != "info" for rank in f.ranks}
    labels = [style.marked(style.literal(style.shortened(end[1])), end in blamed) for end in places]
    heat = {
        "type": "heatmap",
        "z": shares,
        "zmin": 0,
        "zmax": 1,
        "xgap": 2,
        "ygap": 2,
        "colorscale": style.HEAT,
        "colorbar": style.colour_bar("below the fastest link") | {"tickformat": ".0%"},
        "text": details,
        "hovertemplate": "%{text}<extra></extra>",
        "hoverongaps": False,
    }
    figures = [
        {"x": column, "y": row, "text": rate, "showarrow": False}
        for row, cells in enumerate(rates if len(places) <= MAX_LABELLED_ENDS else [])
        for column, rate in enumerate(cells)
        if rate
    ]
    caption = f"One stream, in the slower direction. The fastest link carries {wording.rate(fastest)}."
    if len(measured) > len(places):
        caption += f" These are the {len(places)} of {len(measured):,} with the slowest links."
    if probe.sampled:
        caption += " Empty cells were not measured."
    return Figure(
        key="links",
        title="Links, as the probe measured them",
        caption=caption,
        data=[heat],
        layout=style.layout(
            style.rows_height(len(places)) + 40,
            xaxis=style.label_axis(labels, downwards=False),
            yaxis=style.label_axis(labels),
            annotations=figures,
        ),
    )
