"""The report as the terminal shows it: verdict first, then findings, then phases by rank."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from ..records import wording
from ..records.phases import PHASES
from ..records.report import Finding, FunctionTime, Report
from ..records.stacks import Frame
from .console import Console, TextTable
from .groups import RankGroup, blamed, rank_groups
from .mesh import ROLE_COLUMNS, ROLES_TITLE, grid_of, role_rows
from .mesh_text import print_grid

MAX_ROWS = 16
VERDICT_STYLES = {True: "healthy", False: "critical", None: "bold"}
TITLE = "Milliseconds a step"
# The functions that are listed take at least this share of the step.
MAX_FUNCTIONS, MIN_FUNCTION_SHARE = 5, 0.03


def print_findings(console: Console, problems: Iterable[tuple[Finding, list[Finding]]]) -> None:
    for finding, changes in problems:
        console.say()
        console.say(f"[{finding.severity}] {finding.headline}", finding.severity)
        for line in (
            finding.message,
            *(c.message for c in changes),
            f"Fix: {finding.fix}",
            *_stack_lines(finding),
        ):
            console.say(line, indent=2)


def print_report(console: Console, report: Report, extra_lines: Sequence[str] = ()) -> None:
    console.say(f"ScaleGuard: {report.verdict}", VERDICT_STYLES[report.healthy])
    console.say(figures_line(report))
    print_findings(console, report.problems)
    if report.step_ms is not None:
        console.table(_phase_table(console, report))
        if roles := role_rows(report):
            console.table(TextTable(ROLES_TITLE, ["role"], ROLE_COLUMNS, roles))
        # Where the model is not split, the table of phases goes by host already.
        if report.mesh and len(report.mesh.sizes) > 1 and (grid := grid_of(report)):
            print_grid(console, grid, set(blamed(report)))
        if (functions := _function_table(report)).rows:
            console.table(functions)
    if parts := [
        f"{part} {wording.milliseconds(1000 * s)}" for part, s in report.wall_time_s.items() if s >= 0.05
    ]:
        console.say(f"Wall time: {', '.join(parts)}.")
    for line in [*source_lines(report), *unmeasured_lines(report), *report.notes, *extra_lines]:
        console.say(line)
    if report.run_dir:
        console.say(f"Run folder: {report.run_dir}")


def source_lines(report: Report) -> Iterator[str]:
    if report.samples_source:
        yield f"Samples are counted from {report.samples_source}."
    if report.mfu is not None:
        yield f"MFU takes the FLOPs from {report.flops_source}, and the peak from {report.peak_source}."
    elif shows_flops(report):
        yield f"FLOPs are taken from {report.flops_source}."


def shows_flops(report: Report) -> bool:
    """They stand in for an MFU that the user could have expected."""
    return report.model_flops_per_s is not None and "mfu" in report.unmeasured


def unmeasured_lines(report: Report) -> Iterator[str]:
    for why in dict.fromkeys(report.unmeasured.values()):
        names = [name for name, own in report.unmeasured.items() if own == why]
        yield f"Not measured: {wording.listed(names)}: {why}."


def figures_line(report: Report) -> str:
    parts = [wording.count(report.world_size, "rank"), wording.count(report.steps, "step")]
    if report.step_ms is not None:
        parts.append(f"{wording.milliseconds(report.step_ms)} a step")
    if report.samples_per_s is not None:
        parts.append(f"{report.samples_per_s:,.{0 if report.samples_per_s >= 100 else 1}f} samples/s")
        if (distinct := report.distinct_samples_per_s) is not None and distinct < report.samples_per_s:
            parts[-1] += f" ({wording.percent(1 - distinct / report.samples_per_s)} of them repeats)"
    if report.tokens_per_s is not None:
        parts.append(f"{report.tokens_per_s:,.0f} tokens/s")
    if report.mfu is not None:
        parts.append(f"MFU {wording.percent(report.mfu)}")
    if shows_flops(report):
        parts.append(wording.flops(report.model_flops_per_s or 0))
    if report.bubble is not None:
        parts.append(f"bubble {wording.percent(report.bubble)}")
    if report.work.padding is not None:
        parts.append(f"{wording.percent(report.work.padding)} padding")
    if report.efficiency is not None and report.world_size > 1:
        parts.append(f"estimated efficiency {wording.percent(report.efficiency)}")
    if report.device_busy is not None:
        parts.append(f"GPU busy {wording.percent(report.device_busy)}")
    if report.bandwidth_bits_per_s and report.gradient_bytes:
        bound = "up to " if report.bandwidth_is_upper_bound else ""
        parts.append(
            f"{wording.size(report.gradient_bytes)} of gradients at "
            f"{bound}{wording.rate(report.bandwidth_bits_per_s)}"
        )
    return ", ".join(parts)


def finding_text(finding: Finding, changes: Sequence[Finding] = ()) -> str:
    """One finding for a log, with the changes that it explains, and with the stacks of a hang below it."""
    message = " ".join(one.message for one in (finding, *changes))
    opening = f"ScaleGuard {finding.severity} [{finding.rule}] {message} Fix: {finding.fix}"
    return wording.printable("\n".join([opening, *_stack_lines(finding)]))


class _Stack(msgspec.Struct):
    ranks: list[int]
    frames: list[str]
    worker: bool = False


def _stack_lines(finding: Finding) -> Iterator[str]:
    if not finding.is_hang or finding.severity == "info":
        return
    try:
        stacks = msgspec.convert(finding.evidence.get("stacks", []), list[_Stack])
    except msgspec.ValidationError:  # evidence is free-form, and may come from an edited file
        return
    for stack in stacks:
        if stack.frames:
            whose = "a loader worker of " * stack.worker + wording.ranks(stack.ranks)
            yield f"Stack of {whose}, innermost last:"
            yield from (f"  {frame}" for frame in stack.frames)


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


def function_sides(report: Report, shown: Sequence[FunctionTime]) -> list[str]:
    """The headings over a function's time, and over that on the peers where there are culprits."""
    own = wording.ranks(report.function_ranks) if report.function_ranks else "all ranks"
    return [own, *["peers"] * any(one.peers_ms is not None for one in shown)]


def guilty_cells(report: Report, groups: Sequence[RankGroup], phases: Sequence[str]) -> set[tuple[int, int]]:
    """The index of the group and of the phase, wherever a warning blames a rank."""
    culprits = {(rank, f.phase) for f in report.findings if f.severity != "info" for rank in f.ranks}
    return {
        (row, column)
        for row, group in enumerate(groups)
        for column, phase in enumerate(phases)
        if any((rank, phase) in culprits for rank in group.ranks)
    }


def phase_cell(ms: float | None, is_guilty: bool = False) -> str:
    return "-" if ms is None else f"{'*' * is_guilty}{ms:,.1f}"


def _phase_table(console: Console, report: Report) -> TextTable:
    groups = rank_groups(report, MAX_ROWS)
    shown_anyway = {"comm", "wait", *report.unmeasured}
    # Phases that never occurred only take up room.
    phases = [p for p in PHASES if any(group.phases_ms[p] for group in groups) or p in shown_anyway]
    guilty = guilty_cells(report, groups, phases)

    def cell(row: int, column: int) -> str:
        return phase_cell(groups[row].phases_ms[phases[column]], (row, column) in guilty)

    names = [(wording.listed(wording.spans(group.ranks)), group.host) for group in groups]
    wide = TextTable(TITLE, ["rank", "host"], phases, marked={(row, column + 2) for row, column in guilty})
    for row, name in enumerate(names):
        wide.add_row(*name, *(cell(row, column) for column in range(len(phases))))
    if console.fits(wide) or len(groups) >= len(phases):
        return wide
    # The terminal is too narrow, so the table is turned and no figure is cut short.
    tall = TextTable(TITLE, ["phase"], list(map("\n".join, names)), marked={(c, r + 1) for r, c in guilty})
    for column, phase in enumerate(phases):
        tall.add_row(phase, *(cell(row, column) for row in range(len(groups))))
    return tall
