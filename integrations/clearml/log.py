"""What one run reports to its task, and when."""

import html
import multiprocessing
import sys
import time
from collections.abc import Sequence
from typing import Any

from scaleguard import Finding, Update

from ..pace import Backoff, ScalarFeed
from .artifacts import upload_records, upload_report

TITLE = "ScaleGuard"
TAG_PREFIX, SINGLE_PREFIX = "scaleguard:", "scaleguard/"
# ClearML spends far longer on a scalar than TensorBoard does, and shares rank 0's cores.
SCALARS = {"growth": 0.5, "longest_s": 60.0}
PLOTS = {"growth": 1.0, "shortest_s": 15.0, "longest_s": 300.0}
# A job that is killed keeps the records of its last upload.
RECORDS = {"growth": 1.0, "shortest_s": 300.0, "longest_s": 3600.0}
# Long enough for an event to reach ClearML's pipe. A flush that finds one on its way sleeps for 0.1 s.
HANDOVER_S = 0.01
LINE_LENGTH, MAX_COLUMN_LENGTH = 110, 80  # in characters: of a table of usual width, and of one column
LINE_PX, ROW_PX, TITLE_PX = 20, 12, 60

# By task, the last iteration that this process has logged at.
_last_iteration: dict[str, int] = {}


class TaskLog:
    def __init__(self, task: Any) -> None:
        _forget_dead_pools()
        self._task, self._logger = task, task.get_logger()
        self._scalars, self._plots = ScalarFeed(Backoff(**SCALARS)), Backoff(**PLOTS)
        self._records: Backoff | None = None
        self._offset: int | None = None
        self._said: list[Finding] = []

    def write(self, update: Update, now: float) -> None:
        if self._records is None:
            self._start(update)
            self._records = Backoff(**RECORDS)
            self._records.due(now)
        scalars = self._scalars.take(update, now)
        iteration = self._iteration(update)
        for name, value in scalars.items():
            chart, series = name.split("/")
            self._logger.report_scalar(f"{TITLE} {chart}", series, value, iteration)
        self._said += update.new_findings
        news = update.final or bool(update.new_findings)
        if refresh := (news or update.run.warmed_up) and self._plots.due(now, news):
            self._show(update)
            for name, value in _single_values(update).items():
                self._logger.report_single_value(SINGLE_PREFIX + name, value)
            # What follows waits for the server, so it comes last.
            if news:
                self._tag(update)
            hung = any(finding.rule == "hang" for finding in update.new_findings)
            if self._records.due(now, update.final or hung):
                upload_records(self._task, update)
                upload_report(self._task, update)
        # Whoever reports the 100th unflushed event sleeps for 0.1 s. Ours must not make that the trainer.
        if (scalars or refresh) and not update.final:
            self._task.flush()

    def _iteration(self, update: Update) -> int:
        """The trainer's step. A later trainer that counts from 0 again continues the earlier one's charts."""
        if not update.step:
            return 0
        if self._offset is None:
            last = _last_iteration.get(self._task.id, 0)
            self._offset = last if update.run.first_trainer_step <= 1 else 0
        _last_iteration[self._task.id] = iteration = self._offset + update.trainer_step
        return iteration

    def _start(self, update: Update) -> None:
        """ClearML's reporting process reads nothing before its first flush, and plots would fill its pipe."""
        self._logger.report_single_value(f"{SINGLE_PREFIX}world_size", update.report.world_size)
        time.sleep(HANDOVER_S)
        self._task.flush()

    def close(self) -> None:
        # ClearML sends the rest as the main process exits. A worker process may end without that.
        if multiprocessing.parent_process() is not None:
            self._task.flush(wait_for_uploads=True)

    def _show(self, update: Update) -> None:
        """Always at iteration 0: ClearML replaces a plot of the same name and iteration."""
        view = update.view
        figures = ", ".join(f"{value} {what}" for value, what in view.headlines)
        self._table("verdict", "Verdict", [[view.verdict], [figures], *([note] for note in view.notes)])
        findings = [
            [
                f"{card.severity}: {card.headline}",
                card.message,
                card.fix,
                "; ".join(map(" ".join, card.evidence)),
            ]
            for card in view.cards
        ]
        header = ["finding", "what happened", "fix", "evidence"]
        self._table("findings", "Findings", [header, *(findings or [["none", "", "", ""]])])
        for figure in view.figures:
            # ClearML puts the title in the layout, and needs room for it.
            layout = figure.layout | {"margin": figure.layout["margin"] | {"t": TITLE_PX + 30}}
            layout["height"] += TITLE_PX
            self._logger.report_plotly(
                f"{TITLE} {figure.key}", figure.title, {"data": figure.data, "layout": layout}, 0
            )
        for table in view.tables:
            rows = [
                [f"▶ {row[0]}", *row[1:]] if at in table.marked else row for at, row in enumerate(table.rows)
            ]
            self._table(table.key, table.title, [table.header, *rows])

    def _table(self, key: str, title: str, rows: Sequence[Sequence[str]]) -> None:
        """plotly's tables wrap their text, but neither size their columns to it nor grow to fit."""
        widths = [min(max(map(len, column)), MAX_COLUMN_LENGTH) + 2 for column in zip(*rows, strict=True)]
        room = [max(width * LINE_LENGTH // sum(widths), 1) for width in widths]
        lines = sum(max(1 + len(cell) // fits for cell, fits in zip(row, room, strict=True)) for row in rows)
        margin = {"l": 10, "r": 10, "t": TITLE_PX, "b": 10}
        self._logger.report_table(
            f"{TITLE} {key}",
            title,
            0,
            # plotly reads some HTML and LaTeX, and names must show as typed.
            [[html.escape(cell, quote=False).replace("$", "&#36;") for cell in row] for row in rows],
            extra_layout={"height": 2 * TITLE_PX + ROW_PX * len(rows) + LINE_PX * lines, "margin": margin},
            extra_data={"columnwidth": widths},
        )

    def _tag(self, update: Update) -> None:
        findings = [cause for cause, _ in update.report.problems] if update.final else self._said
        rules = [finding.rule for finding in findings if finding.severity != "info"]
        if update.final and update.report.healthy:
            rules.append("healthy")
        # The SDK's copy lacks tags that were added since, and `set_tags` replaces them all.
        self._task.reload()
        before = list(self._task.get_tags() or ())
        tags = [tag for tag in before if not tag.startswith(TAG_PREFIX)]
        tags += [TAG_PREFIX + rule for rule in dict.fromkeys(rules)]
        if set(tags) != set(before):
            self._task.set_tags(tags)


def _forget_dead_pools() -> None:
    """A forked child inherits ClearML's upload pools without their threads, so it can never exit once it has
    reported anything. That is only with `report_use_subprocess` off. ClearML makes new pools when needed.
    """
    metrics = getattr(sys.modules.get("clearml.backend_interface.metrics.interface"), "Metrics", None)
    for name in ("_upload_pool", "_file_upload_pool"):
        keeper = getattr(getattr(metrics, name, None), "_worker_handler", None)
        if keeper is not None and not keeper.is_alive():
            setattr(metrics, name, None)


def _single_values(update: Update) -> dict[str, float]:
    """The headline figures. Those that were not measured are left out, since ClearML would store a 0."""
    report = update.report
    distinct = report.distinct_samples_per_s
    values = {
        "world_size": report.world_size,
        "steps": report.steps,
        "step_ms": report.step_ms,
        "samples_per_s": report.samples_per_s,
        "distinct_samples_per_s_per_rank": distinct and distinct / report.world_size,
        "efficiency": report.efficiency,
        "bandwidth_bits_per_s": report.bandwidth_bits_per_s,
    }
    if report.step_ms is not None and "comm" not in report.unmeasured:
        means = update.scalars_since(None)
        values |= {f"{phase}_ms": means.get(f"phases_ms/{phase}") for phase in ("comm", "wait")}
    return {name: value for name, value in values.items() if value is not None}
