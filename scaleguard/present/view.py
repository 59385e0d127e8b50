"""The one view of a report, which the terminal, the HTML page, TensorBoard and ClearML all show."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct, field

from ..analyse.run import Run
from ..errors import ScaleGuardError
from ..records import wording
from ..records.links import ProbeResult
from ..records.report import RESULT_FORMAT, Report
from ..storage.documents import read_document
from .cards import Card, card
from .figures.connections import connections_figure
from .figures.functions import functions_figure
from .figures.lateness import lateness_figure
from .figures.links import links_figure
from .figures.memory import memory_figure
from .figures.mesh import mesh_figure
from .figures.phases import phases_figure
from .figures.progress import progress_figure
from .figures.scaling import forecast_figure
from .figures.style import MAX_LEGIBLE_ROWS, Figure
from .figures.wall_time import wall_time_figure
from .groups import rank_groups
from .tables import Table, functions_table, hosts_table, ranks_table, roles_table, settings_table

PROBE_FILE = "probe.json"


class View(Struct, frozen=True, kw_only=True):
    """A result, ready to display. Its text is plain, except in figures, where it is escaped for plotly."""

    format: int = RESULT_FORMAT
    name: str
    verdict: str
    tone: str  # "healthy", "warning", "critical" or "neutral"
    headlines: list[tuple[str, str]]  # a figure and what it is
    cards: list[Card]
    figures: list[Figure]
    tables: list[Table]
    notes: list[str]
    caveats: list[str] = field(default_factory=list)  # why the verdict may mislead
    findings_first: bool = True
    live: bool = False  # The run was still going when the view was made.
    given_name: str = ""  # the run's `name` option
    hung: bool = False  # The first card is a hang that lasts, so it comes before all figures.
    typed: list[str] = field(default_factory=list)  # names whose backticks are the user's, and mark no code

    @property
    def figures_line(self) -> str:
        """The headline figures as one line of text."""
        return ", ".join(map(" ".join, self.headlines))

    def prose(self, text: str, plain: Callable[[str], str], code: Callable[[str], str]) -> str:
        """A message with `code` applied to the text between backticks, and `plain` to the rest."""
        names = "".join(f"{re.escape(name)}|" for name in sorted(self.typed, key=len, reverse=True))
        parts, done = [], 0
        for found in re.finditer(f"{names}`([^`\\n]+)`", text):
            if found[1]:
                parts += [plain(text[done : found.start()]), code(found[1])]
                done = found.end()
        return "".join([*parts, plain(text[done:])])


def run_view(run: Run, report: Report, probe: ProbeResult | None = None) -> View:
    """The full view of a run. Without `probe`, one is looked for in the run folder and its parent."""
    probe = probe or _nearby_probe(run, report.run_dir)
    groups = rank_groups(report, MAX_LEGIBLE_ROWS)
    figures = [
        phases_figure(report, groups),
        mesh_figure(report),
        connections_figure(report),
        functions_figure(report),
        lateness_figure(run, groups),
        progress_figure(run, report),
        memory_figure(run, report),
        wall_time_figure(report),
        forecast_figure(run),
        links_figure(probe) if probe else None,
    ]
    if any("grows" in finding.evidence for finding in report.findings):
        figures.sort(key=lambda figure: figure is None or figure.key not in ("phases", "memory"))
    tables = [ranks_table(report, groups)] if report.step_ms is not None else []
    tables += [roles_table(report), functions_table(report), hosts_table(run, report), settings_table(run)]
    words = run_words(run, report)
    return msgspec.structs.replace(
        words,
        cards=[*words.cards, *(card(finding, "probe: ") for finding in (probe.findings if probe else ()))],
        figures=[figure for figure in figures if figure],
        tables=[table for table in tables if table.rows],
    )


def run_words(run: Run, report: Report) -> View:
    """The view without its figures and tables, which is much cheaper to make."""
    problems = sorted(report.problems, key=lambda problem: not (problem[0].is_hang and problem[0].stands))
    folder = Path(report.run_dir).name if report.run_dir else run.meta.started
    worst = report.findings[0].severity if report.findings else "warning"
    return View(
        name=f"{report.name} ({folder})" if report.name else folder,
        verdict=report.verdict,
        tone={True: "healthy", False: worst, None: "neutral"}[report.healthy],
        headlines=list(_headlines(report)),
        cards=[card(finding, changes=changes) for finding, changes in problems],
        figures=[],
        tables=[],
        notes=[*_source_lines(report), *_unmeasured_lines(report), *report.notes],
        hung=any(finding.is_hang and finding.stands for finding, _ in problems),
        live=run.meta.is_live,
        given_name=report.name,
        typed=_typed_names(run, report),
    )


def _typed_names(run: Run, report: Report) -> list[str]:
    """The names in a run that hold a backtick."""
    names = [*run.hosts, *run.meta.labels.values(), run.meta.script, report.name]
    names += [
        name for finding in report.findings for code in finding.code for name in (code.function, code.file)
    ]
    return sorted({name for name in names if "`" in name})


def _source_lines(report: Report) -> Iterator[str]:
    if report.samples_source:
        yield f"Samples are counted from {report.samples_source}."
    if report.mfu is not None:
        yield f"MFU takes the FLOPs from {report.flops_source}, and the peak from {report.peak_source}."
    elif _shows_flops(report):
        yield f"FLOPs are taken from {report.flops_source}."


def _shows_flops(report: Report) -> bool:
    """FLOP/s are shown where a GPU job has no MFU."""
    return report.model_flops_per_s is not None and "mfu" in report.unmeasured


def _unmeasured_lines(report: Report) -> Iterator[str]:
    for why in dict.fromkeys(report.unmeasured.values()):
        names = [name for name, own in report.unmeasured.items() if own == why]
        yield f"Not measured: {wording.listed(names)}: {why}."


def _nearby_probe(run: Run, run_dir: str | None) -> ProbeResult | None:
    """Finds a probe's result that measured a host of this run. Others may come from another cluster."""
    for folder in (Path(run_dir), Path(run_dir).absolute().parent) if run_dir else ():
        with contextlib.suppress(ScaleGuardError):
            probe = read_document(folder / PROBE_FILE, ProbeResult)
            if any(host.name in run.hosts for host in probe.hosts):
                return probe
    return None


def _headlines(report: Report) -> Iterator[tuple[str, str]]:
    yield f"{report.world_size:,}", "rank" if report.world_size == 1 else "ranks"
    yield f"{report.steps:,}", "step" if report.steps == 1 else "steps"
    if report.step_ms is not None:
        yield wording.milliseconds(report.step_ms), "a step"
    if report.samples_per_s is not None:
        yield samples_per_s(report.samples_per_s), "samples/s"
        if (distinct := report.distinct_samples_per_s) and distinct < 0.99 * report.samples_per_s:
            yield samples_per_s(distinct), "distinct samples/s"
    if report.tokens_per_s is not None:
        yield samples_per_s(report.tokens_per_s), "tokens/s"
    if report.mfu is not None:
        yield wording.percent(report.mfu), "MFU"
    if _shows_flops(report):
        yield wording.flops(report.model_flops_per_s or 0), "in the model"
    if report.bubble is not None:
        yield wording.percent(report.bubble), "bubble"
    if report.work.padding is not None:
        yield wording.percent(report.work.padding), "padding"
    if report.efficiency is not None and report.world_size > 1:
        yield wording.percent(report.efficiency), "estimated efficiency"
    if report.device_busy is not None:
        yield wording.percent(report.device_busy), "GPU busy"
    if report.bandwidth_bits_per_s and report.gradient_bytes:
        bound = "up to " if report.bandwidth_is_upper_bound else ""
        yield (
            bound + wording.rate(report.bandwidth_bits_per_s),
            f"for {wording.size(report.gradient_bytes)} of gradients",
        )


def samples_per_s(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 100 else 1}f}"
