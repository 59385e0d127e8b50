"""One frame of `scaleguard top`. On a terminal it fits the screen, and the verdict is never left out."""

import io
import math
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ..analyse.run import Run
from ..analyse.totals import Totals
from ..records import wording
from ..records.phases import PHASES
from ..records.report import Report
from ..records.wording import duration
from .cards import Card, card
from .console import Console, TextTable
from .figures.style import shortened
from .groups import RankGroup, rank_groups
from .scalars import job_rate
from .tables import guilty_cells, phase_cell
from .terminal import MAX_ROWS, verdict_style
from .view import run_words, samples_per_s

# The pace and the phases are means over about this long, and over no fewer steps than these.
RECENT_MS, MIN_RECENT_STEPS = 10_000, 8
# A pause in the steps is shown once it is longer than both of these: seconds, and usual steps.
PAUSE_S, PAUSE_STEPS = 6.0, 3
# The table's title and heading take this many lines, and it has at least so many rows.
TABLE_HEAD, MIN_ROWS = 4, 4
REST = "rest"


def frame(run: Run, report: Report, now: float, width: int | None, height: float = math.inf) -> list[str]:
    """The lines, with their colours. Without a `width` they are not wrapped."""
    recent, view = _recent(run), run_words(run, report)
    head = _Lines(width)
    name = Path(report.run_dir or "").name
    head.say(f"{report.name or run.meta.script or 'ScaleGuard'} ({name}): {_state(run, report, now)}", "bold")
    head.say(view.verdict, verdict_style(view))
    head.say(view.figures_line)
    if pace := _pace(run, report, recent):
        head.say(pace)
    rows = min(report.world_size, MIN_ROWS) if report.step_ms is not None else -TABLE_HEAD
    lines = head.taken()
    lines += _findings(report, width, height - len(lines) - TABLE_HEAD - rows)
    if report.step_ms is not None:
        limit = int(
            np.clip(height - len(lines) - TABLE_HEAD, MIN_ROWS, MAX_ROWS if height == math.inf else 64)
        )
        table = _Lines(width)
        table.table(_table(table, _as_lately(report, recent), limit))
        lines += table.taken()
    return lines


class _Lines(Console):
    def __init__(self, width: int | None) -> None:
        super().__init__(io.StringIO(), width)
        self._written: list[str] = []

    def taken(self) -> list[str]:
        return self._written

    def write(self, text: str, ends_line: bool = True) -> None:
        self._written += text.split("\n")


def _state(run: Run, report: Report, now: float) -> str:
    meta = run.meta
    if meta.state != "running" or meta.endings:
        return meta.state if meta.state != "running" else "ending"
    recorded_ms = run.warmup.phases_ms[0].sum() + run.totals.phases_ms[0].sum() * run.warmed_up
    paused_s = now - meta.began_at - float(recorded_ms) / 1000
    is_dated = meta.began_at and not run.steps_without_records
    state = "hung" if any(one.is_hang and not one.until_step for one in report.findings) else "running"
    if is_dated and (state == "hung" or paused_s > max(PAUSE_S, PAUSE_STEPS * (run.step_ms or 0) / 1000)):
        return f"{state}, no step for {duration(paused_s)}"
    return state


def _recent(run: Run) -> Totals:
    steps = max(RECENT_MS / (run.step_ms or RECENT_MS), MIN_RECENT_STEPS)
    return run.totals_between(round(run.steps + run.steps_without_records - steps))


def _pace(run: Run, report: Report, recent: Totals) -> str:
    if not recent.steps.any():
        return ""
    step_ms = float(recent.phases_ms.sum() / recent.steps.sum())
    parts = [f"{wording.milliseconds(step_ms)} a step"]
    if report.samples_per_s is not None and recent.steps.all():
        parts.append(f"{samples_per_s(job_rate(run, recent.samples, recent.phases_ms))} samples/s")
    return f"Lately: {', '.join(parts)}"


def _findings(report: Report, width: int | None, room: float) -> list[str]:
    """The open warnings with their messages and fixes, or with as much of those as there is room for."""
    findings = [card(one, changes=changes) for one, changes in report.problems if one.stands]
    for whole in range(len(findings), -1, -1):
        lines = [line for at, one in enumerate(findings) for line in _finding(one, width, at < whole)]
        if len(lines) < room:
            return [""] * bool(lines) + lines
    kept = max(int(room) - 2, 0)
    return ["", *lines[:kept], "`scaleguard report` has the rest."] if findings else []


def _finding(finding: Card, width: int | None, is_whole: bool) -> list[str]:
    lines = _Lines(width)
    lines.say(f"[{finding.severity}] {finding.headline}", finding.severity)
    for text in (finding.text, f"Fix: {finding.fix}") if is_whole else ():
        lines.say(text, indent=2)
    return lines.taken()


def _as_lately(report: Report, recent: Totals) -> Report:
    """The report with each rank's recent phases, and without the findings that are over."""
    means = recent.per_step(recent.phases_ms).tolist()
    ranks = [
        replace(
            rank,
            phases_ms={
                phase: ms if any(own) and rank.phases_ms[phase] is not None else None
                for phase, ms in zip(PHASES, own, strict=True)
            },
        )
        for rank, own in zip(report.ranks, means, strict=True)
    ]
    return replace(report, ranks=ranks, findings=[one for one in report.findings if not one.until_step])


def _table(console: Console, report: Report, limit: int) -> TextTable:
    """The table of recent phase times. If not all phases fit, the shortest are summed in one column."""
    groups = rank_groups(report, limit)
    guilty = {(row, PHASES[column]) for row, column in guilty_cells(report, groups, PHASES)}

    def importance(phase: str) -> tuple[bool, float]:
        is_blamed = any(phase == other for _, other in guilty)
        return is_blamed, max(group.phases_ms[phase] or 0 for group in groups)

    ordered = sorted((phase for phase in PHASES if any(importance(phase))), key=importance, reverse=True)
    for count in range(len(ordered), -1, -1):
        phases = [phase for phase in PHASES if phase in ordered[:count]]
        table = TextTable(
            "Milliseconds a step, lately", ["rank", "host"], phases + [REST] * (count < len(ordered))
        )
        for row, group in enumerate(groups):
            table.marked |= {(row, at + 2) for at, phase in enumerate(phases) if (row, phase) in guilty}
            cells = [phase_cell(group.phases_ms[phase], (row, phase) in guilty) for phase in phases]
            rest = [phase_cell(sum(group.phases_ms[phase] or 0 for phase in ordered[count:]))]
            table.add_row(_ranks(group), shortened(group.host), *cells, *rest[: count < len(ordered)])
        lines = table.lines(console.width)
        if count <= 1 or (len(lines) == len(groups) + 2 and console.fits(table)):
            break
    return table


def _ranks(group: RankGroup) -> str:
    return group.name.removeprefix("ranks ").removeprefix("rank ")
