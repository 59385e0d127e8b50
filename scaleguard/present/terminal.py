"""The report as the terminal shows it: verdict first, then findings, then phases by rank."""

import io
from collections.abc import Iterator, Sequence
from typing import IO

import msgspec
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ..diagnose.report import headline
from ..records import wording
from ..records.phases import PHASES
from ..records.report import Finding, Report
from .groups import RankGroup, rank_groups

STYLES = {"info": "cyan", "warning": "yellow", "critical": "bold red"}
# Logs of batch jobs have no width of their own, and 80 columns would cut the table.
LOG_WIDTH = 120
MAX_ROWS = 16
TITLE = "Milliseconds a step"


def open_console(file: IO[str]) -> Console:
    """A console that takes no text for markup, so that users' names show as typed."""
    if isinstance(file, io.TextIOWrapper) and file.errors == "strict" and file.encoding.lower() != "utf-8":
        file.reconfigure(
            errors="backslashreplace"
        )  # a host's name must not end the command on a Windows pipe
    console = Console(file=file, markup=False, emoji=False, highlight=False, force_jupyter=False)
    if not console.is_terminal:
        console.width = LOG_WIDTH
    return console


def plain(text: str, style: str = "") -> Text:
    return Text(wording.printable(text), style)


def say(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    """Print a paragraph: wrapped on a terminal, and as one line in a log, where it is searched for."""
    if console.is_terminal:
        console.print(Padding.indent(plain(text, style), indent) if indent else plain(text, style))
    else:
        console.print(plain(" " * indent + text, style), soft_wrap=True)


def print_findings(console: Console, findings: Sequence[Finding]) -> None:
    for finding in findings:
        console.print()
        say(console, f"[{finding.severity}] {headline(finding)}", STYLES[finding.severity])
        say(console, finding.message, indent=2)
        say(console, f"Fix: {finding.fix}", indent=2)
        for line in _stack_lines(finding):
            say(console, line, indent=2)


def print_report(console: Console, report: Report, extra_lines: Sequence[str] = ()) -> None:
    style = {True: "bold green", False: "bold red", None: "bold"}[report.healthy]
    say(console, f"ScaleGuard: {report.verdict}", style)
    say(console, figures_line(report))
    print_findings(console, report.findings)
    if report.step_ms is not None:
        console.print()
        console.print(_phase_table(console, report))
    reasons: dict[str, list[str]] = {}
    for name, why in report.unmeasured.items():
        reasons.setdefault(why, []).append(name)
    unmeasured = [f"Not measured: {wording.listed(names)}: {why}." for why, names in reasons.items()]
    for line in [*unmeasured, *report.notes, *extra_lines]:
        say(console, line)
    if report.run_dir:
        console.print(plain(f"Run folder: {report.run_dir}"), soft_wrap=True)


def figures_line(report: Report) -> str:
    parts = [wording.count(report.world_size, "rank"), wording.count(report.steps, "step")]
    if report.step_ms is not None:
        parts.append(f"{wording.milliseconds(report.step_ms)} a step")
    if report.samples_per_s is not None:
        parts.append(f"{report.samples_per_s:,.{0 if report.samples_per_s >= 100 else 1}f} samples/s")
        if (distinct := report.distinct_samples_per_s) is not None and distinct < report.samples_per_s:
            parts[-1] += f" ({wording.percent(1 - distinct / report.samples_per_s)} of them repeats)"
    if report.efficiency is not None and report.world_size > 1:
        parts.append(f"estimated efficiency {wording.percent(report.efficiency)}")
    if report.bandwidth_bits_per_s and report.gradient_bytes:
        bound = "up to " if report.bandwidth_is_upper_bound else ""
        parts.append(
            f"{wording.size(report.gradient_bytes)} of gradients at "
            f"{bound}{wording.rate(report.bandwidth_bits_per_s)}"
        )
    return ", ".join(parts)


def finding_text(finding: Finding) -> str:
    """One finding for a log, with the stacks of a hang below it."""
    opening = f"ScaleGuard {finding.severity} [{finding.rule}] {finding.message} Fix: {finding.fix}"
    return wording.printable("\n".join([opening, *_stack_lines(finding)]))


class _Stack(msgspec.Struct):
    ranks: list[int]
    frames: list[str]


def _stack_lines(finding: Finding) -> Iterator[str]:
    if finding.rule != "hang" or finding.severity == "info":
        return
    try:
        stacks = msgspec.convert(finding.evidence.get("stacks", []), list[_Stack])
    except msgspec.ValidationError:  # evidence is free-form, and may come from an edited file
        return
    for stack in stacks:
        if stack.frames:
            yield f"Stack of {wording.ranks(stack.ranks)}, innermost last:"
            yield from (f"  {frame}" for frame in stack.frames)


def _phase_table(console: Console, report: Report) -> Table:
    groups = rank_groups(report, MAX_ROWS)
    shown_anyway = {"comm", "wait", *report.unmeasured}
    # Phases that never occurred only take up room.
    phases = [p for p in PHASES if any(group.phases_ms[p] for group in groups) or p in shown_anyway]
    blamed = {(rank, f.phase) for f in report.findings if f.severity != "info" for rank in f.ranks}

    def cell(group: RankGroup, phase: str) -> Text:
        ms = group.phases_ms[phase]
        guilty = any((rank, phase) in blamed for rank in group.ranks)
        return Text("-" if ms is None else f"{'*' * guilty}{ms:,.1f}", "bold red" if guilty else "")

    names = [[plain(wording.listed(wording.spans(group.ranks))), plain(group.host)] for group in groups]
    wide = new_table(TITLE, ["rank", "host"], phases)
    for name, group in zip(names, groups, strict=True):
        wide.add_row(*name, *(cell(group, phase) for phase in phases))
    if console.measure(wide, options=console.options.update_width(1000)).maximum <= console.width:
        return wide
    # Too narrow a terminal: turn the table, so that no figure is cut short.
    tall = new_table(TITLE, ["phase"], [f"{rank.plain}\n{host.plain}" for rank, host in names])
    for phase in phases:
        tall.add_row(phase, *(cell(group, phase) for group in groups))
    return tall if len(groups) < len(phases) else wide


def new_table(title: str, left: Sequence[str], right: Sequence[str]) -> Table:
    table = Table(
        title=title,
        title_justify="left",
        title_style="",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        min_width=len(title),
    )
    for heading in left:
        table.add_column(plain(heading), overflow="fold")
    for heading in right:
        table.add_column(plain(heading), justify="right", overflow="fold")
    return table
