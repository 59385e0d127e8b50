"""What one run puts in its event file, and when."""

import itertools
import os
import re
import time
import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from scaleguard import Update

from ..pace import Backoff, HangPace, ScalarFeed
from .entries import ORIGIN_TAG, PULSE_TAG, VIEW_TAG, Origin, Pulse
from .events import EventFile, is_remote
from .tab import PLUGIN_NAME
from .text_feed import TextFeed

# Keeps the charts together, and apart from the user's own, in the stock views.
PREFIX = "scaleguard."
FOLDER_IN_RUN = "tensorboard"
# Scalars are logged at every update for the first minute, slowing to once a minute after half an hour.
SCALARS = {"growth": 1 / 30, "longest_s": 60.0}
# Copies of the view serve only logs that are without their run folder, and each copy enlarges the event file.
VIEWS = {"growth": 1.0, "shortest_s": 15.0, "longest_s": 900.0}
PULSES = {"growth": 0.0, "shortest_s": 15.0, "longest_s": 15.0}
# In an object store each flush is a file, and TensorBoard lists them all at each reload.
REMOTE_FLUSHES = {"growth": 0.1, "shortest_s": 10.0, "longest_s": 300.0}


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
        self._scalars, self._texts, self._hang = ScalarFeed(Backoff(**SCALARS)), TextFeed(), HangPace()
        self._views = None if log_dir is None else Backoff(**VIEWS)
        self._pulses = Backoff(**PULSES)
        self._flushes = Backoff(**REMOTE_FLUSHES) if is_remote(folder) else None
        self._charts: set[str] = set()
        folders = [os.path.abspath(run_dir)] if run_dir else []
        if run_dir and not is_remote(folder):
            folders.insert(0, os.path.relpath(os.path.realpath(run_dir), os.path.realpath(folder)))
        origin = Origin(name=name, started=started, folders=folders, given_name=first.report.name)
        self._events.blob(0, PLUGIN_NAME, ORIGIN_TAG, msgspec.json.encode(origin))

    @property
    def is_deleted(self) -> bool:
        return self._events.is_deleted

    def write(self, update: Update, now: float) -> None:
        events, step = self._events, update.trainer_step
        with self._scalars.taking(update, now) as scalars:
            if scalars:
                events.scalars(step, {PREFIX + name: value for name, value in scalars.items()})
                self._lay_out({name.partition("/")[0] for name in scalars}, update.report.ranks[0].phases_ms)
        news = self._hang.due(update, now) or update.final or bool(update.new_findings or update.alerts)
        for tag, markdown in self._texts.take(update, now, news).items():
            events.markdown(step, PREFIX + tag, markdown)
        if self._views and self._views.due(now, news):
            view = msgspec.json.encode(update.view)
            events.blob(step, PLUGIN_NAME, VIEW_TAG, zlib.compress(view, 3))
        pace = self._flushes or self._pulses
        if (beats := pace.due(now, news)) and self._views:
            pulse = Pulse(state=update.run.meta.state, heard_at=time.time(), pause_s=pace.pause_s)
            events.blob(step, PLUGIN_NAME, PULSE_TAG, msgspec.json.encode(pulse))
        if beats or not self._flushes:
            events.flush(last=update.final)

    def close(self) -> None:
        self._events.close()

    def _lay_out(self, charts: set[str], phases: Iterable[str]) -> None:
        if charts <= self._charts:
            return
        self._charts |= charts
        categories = {
            "ScaleGuard: the job": ["throughput", "efficiency", "step", "phases_ms", "bandwidth", "memory"],
            "ScaleGuard: phases by rank": [f"{phase}_ms" for phase in phases],
        }
        self._events.layout(
            {
                category: {chart: f"{PREFIX}{chart}/" for chart in members if chart in self._charts}
                for category, members in categories.items()
            }
        )


def _new_folder(wanted: Path) -> str:
    """Makes a folder, numbered if the name is taken. TensorBoard draws two runs in one folder as one line."""
    names = itertools.chain([wanted], (wanted.with_name(f"{wanted.name}-{n}") for n in itertools.count(2)))
    folder = next(path for path in names if not path.exists())
    folder.mkdir(parents=True)
    return str(folder)
