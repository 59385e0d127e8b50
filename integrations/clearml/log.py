"""What one run reports to its task, and when."""

import multiprocessing
import sys
from typing import Any

import msgspec

from scaleguard import Update

from ..pace import Backoff, HangPace, ScalarFeed
from . import events
from .artifacts import upload_records, upload_report
from .offline import leave_note
from .plots import TITLES, plots, table

TITLE = "ScaleGuard"
TAG_PREFIX, SINGLE_PREFIX = "scaleguard:", "scaleguard/"
# The bytes bound what a long run sends: 35 MB in a week for each of the first three, 650 MB for the records.
SMALL = {"free_bytes": 5e6, "bytes_per_s": 50.0}
SCALARS = {"growth": 0.5, "longest_s": 60.0} | SMALL
PLOTS = {"growth": 1.0, "shortest_s": 15.0, "longest_s": 300.0} | SMALL
# A job that is killed keeps the artifacts of its last upload.
REPORTS = {"growth": 1.0, "shortest_s": 300.0, "longest_s": 3600.0} | SMALL
RECORDS = REPORTS | {"free_bytes": 45e6, "bytes_per_s": 1000.0}
# A single value's cell has room for about eight characters.
SINGLE_DIGITS, SINGLE_DECIMALS = 4, 3


class _Earlier(msgspec.Struct):
    """What this process has logged to a task, over all its runs."""

    last_iteration: int = 0
    plots: dict[str, str] = msgspec.field(
        default_factory=dict
    )  # by title, the series of those that show a run
    tags: set[str] = msgspec.field(default_factory=set)


_earlier: dict[str, _Earlier] = {}


class TaskLog:
    def __init__(self, task: Any) -> None:
        _forget_dead_pools()
        self._task, self._server = task, events.Server(task)
        if task.id not in _earlier:
            _earlier[task.id] = _Earlier(plots=self._server.plotted(list(TITLES.values())))
        self._earlier = _earlier[task.id]
        self._scalars, self._plots, self._reports, self._records = (
            Backoff(**pace) for pace in (SCALARS, PLOTS, REPORTS, RECORDS)
        )
        self._feed, self._hang = ScalarFeed(self._scalars), HangPace()
        self._started = False
        self._offset: int | None = None
        self._said: set[str] = set()
        self._removed_tags: set[str] = set()

    def write(self, update: Update, now: float) -> None:
        if not self._started:  # The first artifacts wait for a pause, since a short run soon replaces them.
            self._started = self._reports.due(now) and self._records.due(now)
        iteration = self._iteration(update)
        with self._feed.taking(update, now) as taken:
            scalars = [
                events.scalar(f"{TITLE} {chart}", series, value, iteration)
                for name, value in taken.items()
                for chart, _, series in [name.partition("/")]
            ]
            self._scalars.spent_bytes += self._server.send(scalars)
        news = bool(update.new_findings or update.alerts)
        urgent = self._hang.due(update, now) or news
        if update.final or ((urgent or update.run.warmed_up) and self._plots.due(now, urgent)):
            self._plots.spent_bytes += self._server.send(self._summary(update))
        if update.final or news:
            self._tag(update)
        hung = any(finding.is_hang for finding in update.new_findings)
        uploaded = False
        for pace, upload in ((self._records, upload_records), (self._reports, upload_report)):
            if update.final or pace.due(now, hung):
                pace.spent_bytes += upload(self._task, update)
                uploaded = True
        if uploaded or news:
            leave_note(self._task, self._removed_tags)

    def close(self) -> None:
        """Flushes the task in a child process, which may end without the flush that ClearML does at exit."""
        if multiprocessing.parent_process() is None:
            return
        # A child's thread pools end with it, and ClearML would then wait for ever for an upload in one.
        self._task.flush(wait_for_uploads=not _has_reporting_process(self._task))

    def _iteration(self, update: Update) -> int:
        """The trainer's step, after a continued task's offset, as the user's own scalars have it.

        A later trainer that counts from 0 again continues the earlier one's charts.
        """
        if not update.step:
            return 0
        if self._offset is None:
            self._offset = self._earlier.last_iteration if update.run.first_trainer_step <= 1 else 0
        self._earlier.last_iteration = self._offset + update.trainer_step
        return self._earlier.last_iteration + int(self._task.get_initial_iteration())

    def _summary(self, update: Update) -> list[events.Event]:
        """The plots and single values. A plot cannot be removed, so one that is out of date is blanked."""
        shown = {TITLES[key]: figure for key, figure in plots(update)}
        blanks = {
            title: table(series, ["There is nothing to show here now."], [])
            for title, series in self._earlier.plots.items()
            if title not in shown
        }
        self._earlier.plots = {title: figure["layout"]["title"] for title, figure in shown.items()}
        # Each refresh replaces the last, since all are reported at iteration 0.
        return [
            *(
                events.plot(title, figure["layout"]["title"], msgspec.json.encode(figure), 0)
                for title, figure in (shown | blanks).items()
            ),
            *(
                events.single_value(SINGLE_PREFIX + name, value)
                for name, value in _single_values(update).items()
            ),
        ]

    def _tag(self, update: Update) -> None:
        self._said |= {finding.rule for finding in update.new_findings if finding.severity != "info"}
        closed = {alert.finding.rule for alert in update.alerts if alert.closes}
        self._said -= closed - {finding.rule for finding in update.open_findings}
        rules = self._said
        if update.final:
            rules = {cause.rule for cause, _ in update.report.problems if cause.severity != "info"}
            rules |= {"healthy"} if update.report.healthy else set()
        wanted = {TAG_PREFIX + rule for rule in rules}
        self._earlier.tags |= wanted
        # Tags are removed by full name, since a user's own tag may have our prefix.
        self._removed_tags = {
            TAG_PREFIX + rule for rule in (*update.rule_names, "healthy")
        } | self._earlier.tags
        self._removed_tags -= wanted
        before = self._server.tags()
        tags = [tag for tag in before if tag not in self._removed_tags] + sorted(wanted - set(before))
        if tags != before:
            self._task.set_tags(tags)


def _has_reporting_process(task: Any) -> bool:
    """Whether ClearML reports from a subprocess. That outlives a child, and sends its data within 5 s."""
    monitor = getattr(sys.modules.get("clearml.utilities.process.mp"), "BackgroundMonitor", None)
    return monitor is not None and bool(monitor.is_subprocess_enabled(task))


def _forget_dead_pools() -> None:
    """Drops the upload pools that a forked child inherits from ClearML without their threads.

    With them the child could never exit once it has uploaded anything. That happens only with
    `report_use_subprocess` off. ClearML makes new pools when needed.
    """
    metrics = getattr(sys.modules.get("clearml.backend_interface.metrics.interface"), "Metrics", None)
    for name in ("_upload_pool", "_file_upload_pool"):
        keeper = getattr(getattr(metrics, name, None), "_worker_handler", None)
        if keeper is not None and not keeper.is_alive():
            setattr(metrics, name, None)


def _single_values(update: Update) -> dict[str, float]:
    """The headline figures, rounded. Those that were not measured are left out."""
    report = update.report
    distinct, bandwidth = report.distinct_samples_per_s, report.bandwidth_bits_per_s
    values = {
        "step_ms": report.step_ms,
        "samples_per_s": report.samples_per_s,
        "tokens_per_s": report.tokens_per_s,
        "model_flops_per_s": report.model_flops_per_s,
        "mfu": report.mfu,
        "bubble": report.bubble,
        "distinct_samples_per_s_per_rank": distinct and distinct / report.world_size,
        "efficiency": report.efficiency,
        "goodput": update.goodput.goodput if update.goodput else None,
        "bandwidth_mbit_per_s": bandwidth and bandwidth / 1e6,
    }
    if report.step_ms is not None and "comm" not in report.unmeasured:
        means = update.scalars_since(None)
        values |= {f"{phase}_ms": means.get(f"phases_ms/{phase}") for phase in ("comm", "wait")}
    return {"world_size": report.world_size, "steps": report.steps} | {
        name: round(float(f"{value:.{SINGLE_DIGITS}g}"), SINGLE_DECIMALS)
        for name, value in values.items()
        if value is not None
    }
