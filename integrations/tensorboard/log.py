"""What one run puts in its event file, and when."""

import html
import itertools
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from scaleguard import Finding, Update

from ..pace import Backoff, FindingFeed, ScalarFeed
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
            folder = _new_folder(Path(run_dir or "") / FOLDER_IN_RUN)
        elif is_remote(log_dir):
            folder = f"{log_dir.rstrip('/')}/scaleguard-{name}"
        else:
            folder = _new_folder(Path(log_dir) / f"scaleguard-{name}")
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
        events, step = self._events, update.trainer_step
        if scalars := self._scalars.take(update, now):
            events.scalars(step, {PREFIX + name: value for name, value in scalars.items()})
            self._lay_out({name.partition("/")[0] for name in scalars}, update.report.ranks[0].phases_ms)
        for finding in self._findings.take(update):
            events.markdown(step, f"{PREFIX}findings/{finding.rule}", _finding(finding, update))
        if update.final:
            events.markdown(step, f"{PREFIX}verdict", _verdict(update))
        if self._views and self._views.due(now, update.final or bool(update.new_findings)):
            view = msgspec.json.encode(update.view)
            events.blob(step, PLUGIN_NAME, VIEW_TAG, zlib.compress(view, 3))
        events.flush()

    def close(self) -> None:
        self._events.close()

    def _lay_out(self, charts: set[str], phases: Iterable[str]) -> None:
        if charts <= self._charts:
            return
        self._charts |= charts
        categories = {
            "ScaleGuard: the job": ["throughput", "efficiency", "step", "phases_ms", "bandwidth"],
            "ScaleGuard: phases by rank": [f"{phase}_ms" for phase in phases],
        }
        self._events.layout(
            {
                category: {chart: f"{PREFIX}{chart}/" for chart in members if chart in self._charts}
                for category, members in categories.items()
            }
        )


def _new_folder(wanted: Path) -> str:
    """Two runs in one folder would be drawn as one line."""
    names = itertools.chain([wanted], (wanted.with_name(f"{wanted.name}-{n}") for n in itertools.count(2)))
    folder = next(path for path in names if not path.exists())
    folder.mkdir(parents=True)
    return str(folder)


def _finding(finding: Finding, update: Update) -> str:
    changes = next((changes for cause, changes in update.report.problems if cause == finding), [])
    message = " ".join(one.message for one in (finding, *changes))
    return (
        f"**{finding.severity}: {_literal(finding.headline)}**\n\n"
        f"{_literal(message)}\n\n**Fix:** {_literal(finding.fix)}"
    )


def _verdict(update: Update) -> str:
    figures = ", ".join(map(" ".join, update.view.headlines))
    lines = [f"**{_literal(update.report.verdict)}**", _literal(figures)]
    lines += [f"- {finding.severity}: {_literal(finding.headline)}" for finding, _ in update.report.problems]
    return "\n\n".join(lines)


def _literal(text: str) -> str:
    """`text` such that TensorBoard's Markdown shows it as typed. An underscore inside a word is harmless."""
    text = html.escape(text.replace("\n", " "), quote=False)
    return re.sub(r"[\\`*\[\]]|^[#+-]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
