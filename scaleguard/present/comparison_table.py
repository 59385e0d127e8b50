"""A comparison as the terminal shows it: verdict, throughput, where the loss goes, and what differs."""

from ..records import wording
from ..scaling.compare import Comparison
from .console import Console, TextTable

SCALING = {
    "weak": "Weak scaling: the batch per rank is the same, so the global batch grows with the ranks.",
    "strong": "Strong scaling: the global batch is the same, so each rank does less as ranks are added.",
    "mixed": "Neither weak nor strong scaling throughout: see the batch sizes.",
    "same size": "The runs have the same number of ranks.",
    "unknown": "Weak or strong scaling cannot be told without the batch sizes.",
}
# Parts of the loss that round to nothing in every run only take up room.
VISIBLE_LOSS = 0.005


def print_comparison(console: Console, comparison: Comparison) -> None:
    runs = comparison.runs
    numbers = [f"run {number}" for number in range(1, len(runs) + 1)]
    console.say(f"ScaleGuard: {comparison.verdict}", "bold")
    console.say(SCALING[comparison.scaling])
    for warning in comparison.warnings:
        console.say(f"Warning: {warning}", "warning")

    table = TextTable(
        f"Against run {comparison.reference + 1}",
        ["run", "name"],
        ["ranks", "hosts", "batch", "step ms", "samples/s", "speed-up", "efficiency"],
    )
    for number, run in enumerate(runs, 1):
        table.add_row(
            str(number),
            run.name,
            f"{run.world_size:,}",
            f"{run.hosts:,}",
            f"{run.batch_size:g}" if run.batch_size else "-",
            f"{run.step_ms:,.1f}",
            f"{run.samples_per_s:,.1f}" if run.samples_per_s else "-",
            f"{run.speedup:.2f}",
            wording.percent(run.efficiency),
        )
    console.table(table)

    if parts := [part for part in runs[0].loss if any(abs(run.loss[part]) >= VISIBLE_LOSS for run in runs)]:
        others = [index for index in range(len(runs)) if index != comparison.reference]
        title = "Time lost" if comparison.scaling == "same size" else "Efficiency lost"
        table = TextTable(title, ["to"], [numbers[index] for index in others])
        for part in sorted(parts, key=lambda part: -max(runs[index].loss[part] for index in others)):
            table.add_row(part, *(wording.percent(runs[index].loss[part]) for index in others))
        console.table(table)

    if comparison.differences:
        table = TextTable("What differs", ["setting", *numbers])
        for row in comparison.differences:
            table.add_row(row.setting, *row.values)
        console.table(table)
    else:
        console.say("\nThe runs' recorded settings are the same.")

    lines: list[tuple[str, str]] = [
        (f"{number.capitalize()}: [{finding.severity}] {finding.headline}", finding.severity)
        for number, run in zip(numbers, runs, strict=True)
        for finding in run.findings
        if finding.severity != "info" and finding.explained_by is None
    ]
    lines += ((note, "") for note in comparison.notes)
    lines += ((f"Failed: {failure}", "critical") for failure in comparison.failures)
    if lines:
        console.say()
    for text, style in lines:
        console.say(text, style)
