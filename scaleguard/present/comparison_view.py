"""A comparison of runs as something to look at."""

from ..diagnose.stored import diagnose_folder
from ..errors import ScaleGuardError
from ..records import wording
from ..scaling.compare import ComparedRun, Comparison
from ..scaling.forecast import forecast_run
from ..storage.reader import RunFolder
from .comparison_table import SCALING, VISIBLE_LOSS
from .figures import style
from .figures.phases import stacked_phases
from .figures.scaling import Call, forecast_points, scaling_figure
from .figures.style import Figure
from .tables import Table
from .view import View, card, samples_per_s


def comparison_view(comparison: Comparison) -> View:
    runs = comparison.runs
    numbers = [f"run {number}" for number in range(1, len(runs) + 1)]
    others = [run for index, run in enumerate(runs) if index != comparison.reference]
    largest = max(reversed(others), key=lambda run: run.world_size)
    figures = [_phases(comparison)]
    if len({run.world_size for run in runs}) > 1:
        figures.insert(0, _scaling(comparison))
    differences = Table(
        key="differences",
        title="What differs",
        header=["setting", *numbers],
        rows=[[row.setting, *row.values] for row in comparison.differences],
    )
    same = [] if differences.rows else ["The runs' recorded settings are the same."]
    return View(
        name=f"{wording.count(len(runs), 'run')} compared",
        verdict=comparison.verdict,
        tone="critical" if comparison.failures else "neutral",
        headlines=[
            (f"{runs[comparison.reference].world_size:,} → {largest.world_size:,}", "ranks"),
            (f"{largest.speedup:.2f}", "speed-up"),
            (wording.percent(largest.efficiency), "measured efficiency"),
        ],
        caveats=[*(f"Failed: {failure}" for failure in comparison.failures), *comparison.warnings],
        cards=[
            card(finding, f"{number}: ")
            for number, run in zip(numbers, runs, strict=True)
            for finding in run.findings
            if finding.explained_by is None
            if finding.severity != "info"
        ],
        findings_first=False,
        figures=figures,
        tables=[
            table for table in (_runs(comparison), _loss(comparison, numbers), differences) if table.rows
        ],
        notes=same + comparison.notes,
    )


def _scaling(comparison: Comparison) -> Figure:
    by_samples = all(run.samples_per_s for run in comparison.runs)
    points = [
        Call(
            run.world_size,
            run.samples_per_s if by_samples and run.samples_per_s else run.speedup,
            wording.percent(run.efficiency),
            run.name,
        )
        for run in comparison.runs
    ]
    caption = f"{SCALING[comparison.scaling]} Percentages are measured efficiency."
    unit = "distinct samples/s" if by_samples else "speed-up"
    forecast = (
        _beyond(max(comparison.runs, key=lambda run: run.world_size)) if comparison.scaling == "weak" else []
    )
    if forecast:
        caption += " The forecast is from the largest run."
    return scaling_figure(unit, caption, points[comparison.reference], points, forecast)


def _beyond(largest: ComparedRun) -> list[Call]:
    """The forecast from a run's size on. A comparison keeps too little for that, so this reads the run."""
    if not largest.samples_per_s or largest.samples_per_s != largest.processed_samples_per_s:
        return []
    try:
        run, _ = diagnose_folder(RunFolder(largest.run_dir))
    except ScaleGuardError:  # a comparison may outlive its runs
        return []
    forecast = forecast_run(run, [run.world_size * factor for factor in (1, 2, 4)])
    return [point._replace(label="") for point in forecast_points(run, forecast)] if forecast else []


def _phases(comparison: Comparison) -> Figure:
    runs = comparison.runs
    labels = [
        style.literal(f"run {number}: {style.shortened(run.name)} ({wording.count(run.world_size, 'rank')})")
        for number, run in enumerate(runs, 1)
    ]
    return Figure(
        key="phases",
        title="Where each run's time goes",
        caption="Means over the ranks. comm is moving bytes; wait is standing idle for a later rank.",
        **stacked_phases(labels, [run.phases_ms for run in runs], [None] * len(runs)),
    )


def _runs(comparison: Comparison) -> Table:
    return Table(
        key="runs",
        title=f"Against run {comparison.reference + 1}",
        header=["run", "name", "ranks", "hosts", "batch", "step ms", "samples/s", "speed-up", "efficiency"],
        rows=[
            [
                str(number),
                run.name,
                f"{run.world_size:,}",
                f"{run.hosts:,}",
                f"{run.batch_size:g}" if run.batch_size else "-",
                f"{run.step_ms:,.1f}",
                samples_per_s(run.samples_per_s) if run.samples_per_s else "-",
                f"{run.speedup:.2f}",
                wording.percent(run.efficiency),
            ]
            for number, run in enumerate(comparison.runs, 1)
        ],
        numbers_from=2,
    )


def _loss(comparison: Comparison, numbers: list[str]) -> Table:
    others = {numbers[at]: run for at, run in enumerate(comparison.runs) if at != comparison.reference}
    largest = {
        part: max((run.loss[part] for run in others.values()), key=abs) for part in comparison.runs[0].loss
    }
    return Table(
        key="loss",
        title="Efficiency lost",
        header=["to", *others],
        rows=[
            [part, *(wording.percent(run.loss[part]) for run in others.values())]
            for part in sorted(largest, key=lambda part: -largest[part])
            if abs(largest[part]) >= VISIBLE_LOSS
        ],
        numbers_from=1,
    )
