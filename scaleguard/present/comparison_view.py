"""The view of a comparison of runs."""

from ..records import wording
from ..scaling.comparison import Comparison
from ..scaling.prediction import Forecast
from ..scaling.study import Study, forecast_beyond
from ..scaling.workload import NOISE
from .cards import card
from .comparison_table import SCALING, comparison_notes, comparison_tables
from .figures import style
from .figures.phases import stacked_phases
from .figures.scaling import Point, forecast_points, scaling_figure
from .figures.style import Figure
from .study_table import forecast_tables
from .tables import Table
from .view import View


def comparison_view(comparison: Comparison) -> View:
    runs = comparison.runs
    figures, tables, notes = (
        [_phases(comparison)],
        comparison_tables(comparison),
        comparison_notes(comparison),
    )
    if isinstance(comparison, Study):
        forecast = comparison.forecast
        tables |= forecast_tables(comparison)
        notes += (
            [f"Forecast: {text}" for text in (forecast.verdict, *forecast.assumptions)] if forecast else []
        )
    else:
        is_certain = all(run.usable for run in comparison.judged)
        forecast = forecast_beyond(comparison) if comparison.scaling == "weak" and is_certain else None
    if len({run.world_size for run in comparison.judged}) > 1:
        figures.insert(0, _scaling(comparison, forecast if comparison.scaling == "weak" else None))
    return View(
        name=f"{wording.count(len(runs), 'run')} compared",
        verdict=comparison.verdict,
        tone="critical" if comparison.failures else "neutral",
        headlines=_headlines(comparison),
        caveats=[*(f"Failed: {failure}" for failure in comparison.failures), *comparison.warnings],
        cards=[
            card(finding, f"{run.name}: ")
            for run in runs
            for finding in run.findings
            if finding.explained_by is None
            if finding.severity != "info"
        ],
        findings_first=False,
        figures=figures,
        tables=[
            Table(
                key=key,
                title=table.title,
                header=[*table.names, *table.figures],
                rows=table.rows,
                numbers_from=len(table.names) if table.figures else None,
            )
            for key, table in tables.items()
        ],
        notes=notes,
    )


def _headlines(comparison: Comparison) -> list[tuple[str, str]]:
    """The figures of the verdict's first sentence."""
    if comparison.pair is None:
        return []
    base, run = (comparison.runs[at] for at in comparison.pair)
    ratio = run.speedup / max(base.speedup, 1e-6)
    pace = (f"{ratio:.2f}", "times as fast")
    if base.world_size == run.world_size:
        return [(f"{run.world_size:,}", "rank" if run.world_size == 1 else "ranks"), pace]
    if ratio < 1 - NOISE:
        pace = f"{1 / max(ratio, 1e-6):.2f}", "times as long for the same samples"
    efficiency = "measured efficiency" if comparison.like_for_like else "efficiency, for different work"
    sizes = f"{base.world_size:,} → {run.world_size:,}"
    return [(sizes, "ranks"), pace, (wording.percent(run.efficiency), efficiency)]


def _scaling(comparison: Comparison, forecast: Forecast | None) -> Figure:
    by_samples = all(run.samples_per_s for run in comparison.runs)
    runs, reference = comparison.judged, comparison.runs[comparison.reference]
    # Of several runs of one size, only one gets a label: one that the verdict names, or else the last.
    named = [comparison.runs[at] for at in (*(comparison.pair or ()), comparison.reference)]
    labelled = {run.world_size: run for run in (*runs, *named)}
    points = [
        Point(
            run.world_size,
            run.samples_per_s if by_samples and run.samples_per_s else run.speedup,
            wording.percent(run.efficiency) * (labelled[run.world_size] is run),
            run.name,
        )
        for run in runs
    ]
    caption = f"{SCALING[comparison.scaling]} Percentages are measured efficiency."
    unit = "distinct samples/s" if by_samples else "speed-up"
    last = max(points, key=lambda point: point.ranks)
    beyond = []
    if forecast:
        caption += " The forecast learns from these runs."
        largest_ms = runs[points.index(last)].step_ms
        ahead = forecast_points(forecast, last.value * largest_ms / last.ranks)
        beyond = [point._replace(label="") for point in (last, *ahead)]
    return scaling_figure(unit, caption, points[runs.index(reference)], points, beyond)


def _phases(comparison: Comparison) -> Figure:
    runs = comparison.runs
    names = [style.shortened(run.name) for run in runs]
    if len(set(names)) < len(names):
        names = [f"{number}. {name}" for number, name in enumerate(names, 1)]
    labels = list(map(style.literal, names))
    return Figure(
        key="phases",
        title="Where each run's time goes",
        caption="Means over the ranks. comm is moving bytes; wait is standing idle for a later rank.",
        **stacked_phases(labels, [run.phases_ms for run in runs], [None] * len(runs)),
    )
