"""A run as something to look at: what the HTML page, the TensorBoard tab and ClearML all show."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, field

from ..analyse.run import Run
from ..errors import ScaleGuardError
from ..records import wording
from ..records.links import ProbeResult
from ..records.report import RESULT_FORMAT, Code, Finding, Report
from ..storage.documents import read_document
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
from .terminal import shows_flops, source_lines, unmeasured_lines

# Evidence may list a thousand ranks. The report's JSON has all of it.
MAX_EVIDENCE_LENGTH = 300
MAX_CODE_LINES = 3
HANG_RANK_LISTS = ("waiting", "elsewhere", "silent", "finished", "failed", "absent")
PROBE_FILE = "probe.json"


class _Stack(Struct):
    ranks: list[int]
    frames: list[str]


class Card(Struct, frozen=True, kw_only=True):
    """A finding, in words."""

    severity: str
    headline: str
    message: str
    fix: str
    evidence: list[tuple[str, str]]
    stacks: list[tuple[str, str]] = field(default_factory=list)  # of a hang: whose, and the frames
    when: str = ""  # a sentence, for a fault that began or ended during the run
    code: list[tuple[str, str]] = field(default_factory=list)  # a file and line, and what happens there


class View(Struct, frozen=True, kw_only=True):
    """All text in it is plain, apart from that inside the figures, which is escaped for plotly."""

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
    hung: bool = False  # The first card is a hang that lasts, so it comes before all figures.
    typed: list[str] = field(default_factory=list)  # names whose backticks are the user's, and mark no code

    def prose(self, text: str, plain: Callable[[str], str], code: Callable[[str], str]) -> str:
        """A message with `code` applied to what stands between backticks, and `plain` to the rest."""
        names = "".join(f"{re.escape(name)}|" for name in sorted(self.typed, key=len, reverse=True))
        parts, done = [], 0
        for found in re.finditer(f"{names}`([^`\\n]+)`", text):
            if found[1]:
                parts += [plain(text[done : found.start()]), code(found[1])]
                done = found.end()
        return "".join([*parts, plain(text[done:])])


def run_view(run: Run, report: Report, probe: ProbeResult | None = None) -> View:
    """Without `probe`, one is looked for in the run folder and beside it."""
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
    tables = [ranks_table(groups)] if report.step_ms is not None else []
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
    problems = sorted(report.problems, key=lambda problem: not _is_lasting_hang(problem[0]))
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
        notes=[*source_lines(report), *unmeasured_lines(report), *report.notes],
        hung=any(_is_lasting_hang(finding) for finding, _ in problems),
        typed=_typed_names(run, report),
    )


def _typed_names(run: Run, report: Report) -> list[str]:
    """The names in a run that hold a backtick."""
    names = [*run.hosts, *run.meta.labels.values(), run.meta.script, report.name]
    names += [
        name for finding in report.findings for code in finding.code for name in (code.function, code.file)
    ]
    return sorted({name for name in names if "`" in name})


def card(finding: Finding, prefix: str = "", changes: Sequence[Finding] = ()) -> Card:
    """`changes` are those that the finding explains. Their messages follow its own."""
    evidence = dict(finding.evidence)
    if isinstance(evidence.get("connections"), list):
        del evidence["connections"]  # They have a figure.
    if finding.is_hang:  # Its message has the positions. A list of ranks would read as a count.
        evidence = {
            name: wording.ranks(value) if name in HANG_RANK_LISTS and isinstance(value, list) else value
            for name, value in evidence.items()
            if name != "positions" and value != []
        }
    stacks: list[_Stack] = []
    with contextlib.suppress(
        KeyError, msgspec.ValidationError
    ):  # a user's rule may mean something else by it
        stacks = msgspec.convert(evidence["stacks"], list[_Stack])
        del evidence["stacks"]
    message = " ".join(one.message for one in (finding, *changes))
    return Card(
        severity=finding.severity,
        headline=prefix + finding.headline,
        message=message,
        fix=finding.fix,
        evidence=[(name, _cut(_reading(value))) for name, value in evidence.items()],
        stacks=[(wording.ranks(stack.ranks), "\n".join(stack.frames)) for stack in stacks],
        when=_when(finding, message),
        code=[_code_line(code, finding) for code in finding.code[:MAX_CODE_LINES]],
    )


def _is_lasting_hang(finding: Finding) -> bool:
    return finding.is_hang and finding.severity != "info"


def _when(finding: Finding, message: str) -> str:
    """When the fault began and ended, unless `message` says so already."""
    since, until = finding.since_step or 1, finding.until_step
    unsaid = [
        step
        for step in (since, until)
        if step and step > 1 and not re.search(rf"(steps?|to) {step:,}\b", message)
    ]
    if finding.is_hang or not unsaid:
        return ""
    return f"It began at step {since:,} and " + (f"ended at step {until:,}." if until else "has not ended.")


def _code_line(code: Code, finding: Finding) -> tuple[str, str]:
    remarks = [f"in {code.function}"]
    if not finding.is_hang:
        remarks += [f"{wording.percent(code.share)} of that time", code.activity or ""]
    remarks.append("" if code.own else "library code")
    return f"{code.file}:{code.line}", ", ".join(filter(None, remarks))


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
    if shows_flops(report):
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
        bound = "≤ " if report.bandwidth_is_upper_bound else ""
        yield (
            bound + wording.rate(report.bandwidth_bits_per_s),
            f"for {wording.size(report.gradient_bytes)} of gradients",
        )


def samples_per_s(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 100 else 1}f}"


def _reading(value: object) -> str:
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key}: {_reading(item)}" for key, item in value.items()) + ")"
    if isinstance(value, list | tuple):
        shown = ", ".join(map(_reading, value[: wording.MAX_LISTED]))
        more = len(value) - wording.MAX_LISTED
        return f"{shown} and {more} more" if more > 0 else shown or "none"
    if isinstance(value, bool) or value is None:
        return {True: "yes", False: "no", None: "unknown"}[value]
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def _cut(text: str) -> str:
    return text if len(text) <= MAX_EVIDENCE_LENGTH else f"{text[:MAX_EVIDENCE_LENGTH]}…"
