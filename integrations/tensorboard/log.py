"""What one run puts in its event file, and when."""

import html
import os
import re
import zlib
from pathlib import Path

import msgspec

from scaleguard.diagnose.report import headline
from scaleguard.present.pace import Backoff, FindingFeed, ScalarFeed
from scaleguard.present.terminal import figures_line
from scaleguard.present.update import Update
from scaleguard.present.view import run_view
from scaleguard.records import wording
from scaleguard.records.phases import PHASES
from scaleguard.records.report import Finding
from scaleguard.storage.writer import new_folder

from .entries import ORIGIN_TAG, VIEW_TAG, Origin
from .events import EventFile, is_remote
from .tab import PLUGIN_NAME

# Keeps the charts together, and apart from the user's own, in the stock views.
PREFIX = "scaleguard."
FOLDER_IN_RUN = "tensorboard"
# Every update for the first minute, and a point a minute after half an hour.
SCALARS = {"growth": 1 / 30, "longest_s": 60.0}
# Copies of the view only serve logs that were parted from their run folder, and they pile up.
VIEWS = {"growth": 1.0, "shortest_s": 15.0, "longest_s": 900.0}


class RunLog:
    def __init__(self, log_dir: str | None, first: Update) -> None:
        run_dir, started = first.report.run_dir, first.run.meta.started
        name = Path(run_dir).name if run_dir else re.sub(r"\W", "", started)
        if log_dir is None:
            folder = str(new_folder(Path(run_dir or ""), FOLDER_IN_RUN))
        elif is_remote(log_dir):
            folder = f"{log_dir.rstrip('/')}/scaleguard-{name}"
        else:
            folder = str(new_folder(Path(log_dir), f"scaleguard-{name}"))
        self._events = EventFile(folder)
        self._scalars, self._findings = ScalarFeed(Backoff(**SCALARS)), FindingFeed()
        self._views = None if log_dir is None else Backoff(**VIEWS)
        self._charts: set[str] = set()
        folders = [os.path.abspath(run_dir)] if run_dir else []
        if run_dir and not is_remote(folder):
            folders.insert(0, os.path.relpath(os.path.realpath(run_dir), os.path.realpath(folder)))
        origin = Origin(name=name, started=started, folders=folders)
        self._events.blob(0, PLUGIN_NAME, ORIGIN_TAG, msgspec.json.encode(origin))

    def write(self, update: Update, now: float) -> None:
        events, step = self._events, update.step
        if scalars := self._scalars.take(update, now):
            events.scalars(step, {PREFIX + name: value for name, value in scalars.items()})
            self._lay_out({name.partition("/")[0] for name in scalars})
        for finding in self._findings.take(update):
            events.markdown(step, f"{PREFIX}findings/{finding.rule}", _finding(finding))
        if update.final:
            events.markdown(step, f"{PREFIX}verdict", _verdict(update))
        if self._views and self._views.due(now, update.final or bool(update.new_findings)):
            view = msgspec.json.encode(run_view(update.run, update.report))
            events.blob(step, PLUGIN_NAME, VIEW_TAG, zlib.compress(view, 3))
        events.flush()

    def close(self) -> None:
        self._events.close()

    def _lay_out(self, charts: set[str]) -> None:
        if charts <= self._charts:
            return
        self._charts |= charts
        categories = {
            "ScaleGuard: the job": ["throughput", "efficiency", "step", "phases_ms", "bandwidth"],
            "ScaleGuard: phases by rank": [f"{phase}_ms" for phase in PHASES],
        }
        self._events.layout(
            {
                category: {chart: f"{PREFIX}{chart}/" for chart in members if chart in self._charts}
                for category, members in categories.items()
            }
        )


def _finding(finding: Finding) -> str:
    return (
        f"**{finding.severity}: {_literal(headline(finding))}**\n\n"
        f"{_literal(finding.message)}\n\n**Fix:** {_literal(finding.fix)}"
    )


def _verdict(update: Update) -> str:
    report = update.report
    lines = [f"**{_literal(report.verdict)}**", _literal(figures_line(report))]
    lines += [f"- {finding.severity}: {_literal(headline(finding))}" for finding in report.findings]
    return "\n\n".join(lines)


def _literal(text: str) -> str:
    """`text` such that TensorBoard's Markdown shows it as typed. An underscore inside a word is harmless."""
    text = html.escape(wording.printable(text).replace("\n", " "), quote=False)
    return re.sub(r"[\\`*\[\]]|^[#+-]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
