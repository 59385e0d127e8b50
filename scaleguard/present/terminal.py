"""A run's view as the terminal shows it: verdict first, then findings, then phases by rank."""

from collections.abc import Iterable, Iterator, Sequence

from ..analyse.run import Run
from ..records import wording
from ..records.report import Finding, FunctionTime, Report
from ..records.stacks import OWN_MARK, Frame
from .cards import Card, card
from .console import Console, TextTable
from .groups import blamed, rank_groups
from .mesh import grid_of
from .mesh_text import print_grid
from .tables import Table, function_sides, ranks_table, roles_table
from .view import View, run_words

MAX_ROWS = 16
TITLE = "Milliseconds a step"
# The functions that are listed take at least this share of the step.
MAX_FUNCTIONS, MIN_FUNCTION_SHARE = 5, 0.03


def print_report(console: Console, run: Run, report: Report, extra_lines: Sequence[str] = ()) -> None:
    view = run_words(run, report)
    console.say(f"ScaleGuard: {view.verdict}", verdict_style(view))
    opening = (
        f"{view.given_name} (live)"
        if view.given_name and view.live
        else view.given_name or "Live" * view.live
    )
    console.say(f"{opening}: {view.figures_line}" if opening else view.figures_line)
    print_cards(console, view.cards)
    if report.step_ms is not None:
        console.table(_phase_table(console, ranks_table(report, rank_groups(report, MAX_ROWS))))
        if (roles := roles_table(report)).rows:
            console.table(TextTable(roles.title, roles.header[:1], roles.header[1:], roles.rows))
        # Where the model is not split, the table of phases goes by host already.
        if report.mesh and len(report.mesh.sizes) > 1 and (grid := grid_of(report)):
            print_grid(console, grid, set(blamed(report)))
        if (functions := _function_table(report)).rows:
            console.table(functions)
    if parts := [
        f"{part} {wording.milliseconds(1000 * s)}" for part, s in report.wall_time_s.items() if s >= 0.05
    ]:
        console.say(f"Wall time: {', '.join(parts)}.")
    for line in [*view.notes, *extra_lines]:
        console.say(line)
    if report.run_dir:
        console.say(f"Run folder: {report.run_dir}")


def verdict_style(view: View) -> str:
    return "bold" if view.tone == "neutral" else view.tone


def print_cards(console: Console, cards: Iterable[Card]) -> None:
    for one in cards:
        console.say()
        console.say(f"[{one.severity}] {one.headline}", one.severity)
        for line in (one.text, *map(" ".join, one.code), f"Fix: {one.fix}", *_stack_lines(one)):
            console.say(line, indent=2)


def finding_text(finding: Finding, changes: Sequence[Finding] = ()) -> str:
    """One finding for a log, with the changes that it explains, and with the stacks of a hang below it."""
    one = card(finding, changes=changes)
    opening = f"ScaleGuard {one.severity} [{finding.rule}] {one.message} Fix: {one.fix}"
    return wording.printable("\n".join([opening, *_stack_lines(one)]))


def _stack_lines(one: Card) -> Iterator[str]:
    """The lines of a hang's stacks. Once a hang is over, its stacks are shown only on the HTML page."""
    for whose, frames in one.stacks if one.severity != "info" else ():
        yield f"Stack of {whose}, innermost last:"
        yield from (frame if frame.startswith(OWN_MARK) else f"  {frame}" for frame in frames.split("\n"))


def _function_table(report: Report) -> TextTable:
    def size(one: FunctionTime) -> float:
        return max(one.ms, one.peers_ms or 0)

    largest = sorted(report.functions, key=size, reverse=True)[:MAX_FUNCTIONS]
    shown = [one for one in largest if size(one) >= MIN_FUNCTION_SHARE * (report.step_ms or 0)]
    sides = function_sides(report, shown)
    table = TextTable(f"{TITLE}, by function", ["function", "phase"], sides)
    for one in shown:
        figures = (f"{ms or 0:,.1f}" for ms in (one.ms, one.peers_ms)[: len(sides)])
        table.add_row(str(Frame(one.function, one.file, one.line)), one.phase, *figures)
    return table


def _phase_table(console: Console, ranks: Table) -> TextTable:
    """The table of phase times. Culprits' cells get a star, which also shows in a log without colours."""
    rows = [
        ["*" * ((row, column) in ranks.guilty) + cell for column, cell in enumerate(cells)]
        for row, cells in enumerate(ranks.rows)
    ]
    phases = ranks.header[2:]
    wide = TextTable(TITLE, ranks.header[:2], phases, marked=set(ranks.guilty))
    for cells in rows:
        wide.add_row(*cells)
    if console.fits(wide) or len(rows) >= len(phases):
        return wide
    # The terminal is too narrow, so the table is turned and no figure is cut short.
    marked = {(column - 2, row + 1) for row, column in ranks.guilty}
    tall = TextTable(TITLE, ["phase"], ["\n".join(cells[:2]) for cells in rows], marked=marked)
    for column, phase in enumerate(phases, 2):
        tall.add_row(phase, *(cells[column] for cells in rows))
    return tall
