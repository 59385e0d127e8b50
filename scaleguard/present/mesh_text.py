"""The mesh as lines for a terminal."""

from collections.abc import Iterator

import numpy as np

from ..records import wording
from .console import Console, TextTable
from .mesh import NO_RANK, Grid

# Up to this many columns show their figures. A wider grid has one character for each rank.
MAX_FIGURE_COLUMNS = 8
SHADES = ".:+*#"
BAND = 64


def print_grid(console: Console, grid: Grid, culprits: set[int]) -> None:
    title = f"Own milliseconds a step, on the mesh ({grid.title})"
    if len(grid.columns) > MAX_FIGURE_COLUMNS:
        ends = map(wording.milliseconds, (grid.least_ms, grid.most_ms))
        console.say(f"\n{title}: {SHADES} from {' to '.join(ends)}, and X for a culprit")
        for line in _bands(grid, culprits, max(min(BAND, console.width - max(map(len, grid.rows)) - 1), 8)):
            console.say(line)
        return
    table = TextTable(title, [""], grid.columns)
    for row, (name, ranks) in enumerate(zip(grid.rows, grid.ranks.tolist(), strict=True)):
        table.marked |= {(row, at + 1) for at, rank in enumerate(ranks) if rank in culprits}
        table.add_row(name, *(_cell(grid, rank, rank in culprits) for rank in ranks))
    console.table(table)


def _cell(grid: Grid, rank: int, is_culprit: bool) -> str:
    if rank == NO_RANK:
        return ""
    ms = "-" if np.isnan(grid.own_ms[rank]) else f"{grid.own_ms[rank]:,.1f}"
    return f"rank {rank}: {'*' * is_culprit}{ms}"


def _bands(grid: Grid, culprits: set[int], width: int) -> Iterator[str]:
    levels = (grid.own_ms - grid.least_ms) / (grid.most_ms - grid.least_ms) * (len(SHADES) - 1)
    marks = {rank: "?" if np.isnan(one) else SHADES[round(one)] for rank, one in enumerate(levels.tolist())}
    marks |= dict.fromkeys(culprits, "X") | {NO_RANK: " "}
    margin = max(map(len, grid.rows))
    for start in range(0, len(grid.columns), width):
        names = grid.columns[start : start + width]
        yield f"{'':{margin}} {names[0]} to {names[-1]}"
        for name, ranks in zip(grid.rows, grid.ranks[:, start : start + width].tolist(), strict=True):
            yield f"{name:{margin}} {''.join(map(marks.__getitem__, ranks))}"
