"""A comparison as the terminal shows it: verdict, throughput, where the loss goes, and what differs."""

from ..records import wording
from ..scaling.comparison import Comparison
from .console import Console, TextTable

SCALING = {
    "weak": "Weak scaling: the batch per rank is the same, so the global batch grows with the ranks.",
    "strong": "Strong scaling: the global batch is the same, so each rank does less as ranks are added.",
    "mixed": "Neither weak nor strong scaling throughout: see the batch sizes.",
    "same size": "The runs have the same number of ranks.",
    "unknown": "Weak or strong scaling cannot be told without the batch sizes.",
}
SAME_SETTINGS = "The runs' recorded settings are the same."
# Parts of the loss that round to nothing in every run only take up room.
VISIBLE_LOSS = 0.005


def print_comparison(console: Console, comparison: Comparison) -> None:
    runs = comparison.runs
    console.say(f"ScaleGuard: {comparison.verdict}", "bold")
    if len(runs) > 1:
        console.say(SCALING[comparison.scaling])
    for warning in comparison.warnings:
        console.say(f"Warning: {warning}", "warning")
    for table in comparison_tables(comparison).values():
        console.table(table)
    lines: list[tuple[str, str]] = [
        (f"{run.name}: [{finding.severity}] {finding.headline}", finding.severity)
        for run in runs
        for finding in run.findings
        if finding.severity != "info" and finding.explained_by is None
    ]
    lines += ((note, "") for note in comparison_notes(comparison))
    lines += ((f"Failed: {failure}", "critical") for failure in comparison.failures)
    if lines:
        console.say()
    for text, style in lines:
        console.say(text, style)


def comparison_notes(comparison: Comparison) -> list[str]:
    notes = [SAME_SETTINGS] * (not comparison.differences and len(comparison.runs) > 1)
    if sources := dict.fromkeys(run.samples_source for run in comparison.runs if run.samples_source):
        notes.append(f"Samples are counted from {', or '.join(sources)}.")
    return notes + comparison.notes


def comparison_tables(comparison: Comparison) -> dict[str, TextTable]:
    """The tables that have rows, by key. The HTML page shows the same ones."""
    causes = TextTable("Cause of the largest loss", ["run", "cause"])
    for run in comparison.runs:
        if run.cause:
            causes.add_row(run.name, run.cause)
    differences = TextTable("What differs", ["setting", *(run.name for run in comparison.runs)])
    for row in comparison.differences:
        differences.add_row(row.setting, *row.values)
    tables = {
        "runs": _runs(comparison),
        "causes": causes,
        "loss": _loss(comparison),
        "differences": differences,
    }
    return {key: table for key, table in tables.items() if table.rows}


def _runs(comparison: Comparison) -> TextTable:
    runs = comparison.runs
    has_sizes = len({run.world_size for run in runs}) > 1
    columns: dict[str, list[str | None]] = {
        "scaling": [run.scaling if comparison.scaling == "mixed" else None for run in runs],
        "ranks": [f"{run.world_size:,}" for run in runs],
        "hosts": [f"{run.hosts:,}" for run in runs],
        "batch": [f"{run.batch_size:g}" if run.batch_size else "-" for run in runs],
        "step ms": [f"{run.step_ms:,.1f}" for run in runs],
        "samples/s": [f"{run.samples_per_s:,.1f}" if run.samples_per_s else "unknown" for run in runs],
        "tokens/s": [f"{run.tokens_per_s:,.0f}" if run.tokens_per_s else None for run in runs],
        "speed-up": [f"{run.speedup:.2f}" for run in runs],
        "efficiency": [wording.percent(run.efficiency) if has_sizes else None for run in runs],
    }
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    table = TextTable(f"Against {runs[comparison.reference].name}", ["run"], list(shown))
    for at, run in enumerate(runs):
        table.add_row(run.name, *(cells[at] or "-" for cells in shown.values()))
    return table


def _loss(comparison: Comparison) -> TextTable:
    others = [run for at, run in enumerate(comparison.runs) if at != comparison.reference]
    title, column, losses = "Efficiency lost", "to", [run.loss for run in others]
    if len({run.world_size for run in comparison.runs}) == 1:
        # A loss is a share of the run's own time, which is hard to read where that run is the faster one.
        title, column = "Extra time for the same samples, as a share of the reference's time", "in"
        losses = [
            {part: share / max(run.efficiency, 1e-6) for part, share in run.loss.items()} for run in others
        ]
    table = TextTable(title, [column], [run.name for run in others])
    parts = [
        part for part in comparison.runs[0].loss if any(abs(one[part]) >= VISIBLE_LOSS for one in losses)
    ]
    for part in sorted(parts, key=lambda part: -max(abs(one[part]) for one in losses)):
        table.add_row(part, *(wording.percent(one[part]) for one in losses))
    return table
