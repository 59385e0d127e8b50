"""One rank's part in one run: its meter on the training thread, and the thread that ticks beside it."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timezone

from msgspec.structs import replace

from ..exchange.stores import choose_store
from ..measure.job import Job
from ..measure.meter import Meter, Setting
from ..measure.packets import Packets
from ..present.console import Console
from ..present.terminal import print_report
from ..present.update import Sink
from ..records.meta import RunMeta
from ..records.report import Report
from ..scaling.forecast import summary_line
from . import pace
from .channel import Channel
from .faults import Faults
from .follower import Follower
from .lead import Lead
from .options import Options

_running: "Session | None" = None


def running() -> "Session | None":
    """A process has one tape and one set of wrappers, so it runs one session at a time."""
    return _running


class Session:
    def __init__(
        self, job: Job, setting: Setting, options: Options, token: str, sinks: Callable[[], Sequence[Sink]]
    ) -> None:
        self.faults = Faults(job.rank)
        self._job, self._options = job, options
        self._wake = threading.Event()
        self.meter = Meter(job, setting, options.batch_size, self.faults.warn, self._wake.set)
        self._started = datetime.now(timezone.utc)
        self._name = f"{self._started:%Y%m%d-%H%M%S}-{self._started.microsecond // 1000:03d}{token}"
        self._sinks = sinks() if job.rank == 0 else ()
        self._store = choose_store(options.store, options.output_dir) if job.world_size > 1 else None
        self._lead: Lead | None = None
        self._ended: tuple[float, bool] | None = None  # when, and whether with an exception
        self._thread = threading.Thread(target=self._watch, name="scaleguard", daemon=True)

    @property
    def report(self) -> Report | None:
        return self._lead.publisher.report if self._lead else None

    def start(self) -> None:
        global _running
        try:
            self.meter.start()
            self._thread.start()
        except BaseException:
            self.meter.stop(failed=True)
            raise
        _running = self
        atexit.register(self._abandon)

    def finish(self, failed: bool) -> None:
        """Remove every wrapper, and wait a bounded time for the last results. Does nothing a second time."""
        global _running
        if _running is not self:
            return
        _running = None
        atexit.unregister(self._abandon)
        began = time.monotonic()
        try:
            self.meter.stop(failed)
        finally:
            self._ended = began, failed
            self._wake.set()
        self._thread.join(began + pace.END_WAIT_S + 0.4 - time.monotonic())
        if self._thread.is_alive():
            self.faults.warn("did not finish its report in time; a rule of your own may be blocking")

    def print_summary(self) -> None:
        publisher = self._lead.publisher if self._lead else None
        if self._options.summary and publisher and publisher.report and publisher.run:
            try:
                line = summary_line(publisher.run)
                print_report(Console(sys.stderr), publisher.report, [line] if line else [])
            except Exception as error:
                self.faults.warn("could not print its summary", error)

    def _abandon(self) -> None:
        self.finish(failed=True)

    def _watch(self) -> None:
        role: Lead | Follower | None = None
        try:
            options, recorder = self._options, self.meter.recorder
            packets = Packets(self.meter, options.warmup_steps, options.hang_timeout, self.faults.warn)
            role = self._role()
            born, stepped = time.monotonic(), False
            while self._ended is None:
                now = time.monotonic()
                if not stepped and recorder.steps > 1:
                    born, stepped = now, True
                role.tick(packets.next(now), now, (now - born) * stepped)
                self._wake.wait(pace.tick_s(now - born, options.hang_timeout))
                self._wake.clear()
            began, failed = self._ended
            last = packets.next(time.monotonic(), last=True)
            role.end(replace(last, status=replace(last.status, finished=True, failed=failed)), began)
        except Exception as error:
            self.meter.recorder.thread = None
            self.faults.warn("stopped measuring", error)
            if role:
                role.close(time.monotonic() + 1, failed=False)

    def _role(self) -> Lead | Follower:
        job, options = self._job, self._options
        channel = Channel(self._store, job.rank, self.faults) if job.world_size > 1 else None
        self._store = None
        if channel and job.rank:
            return Follower(self._name, job, options, channel, self.faults)
        meta = RunMeta(
            world_size=job.world_size,
            script=_script(),
            started=self._started.isoformat(timespec="seconds"),
            warmup_steps=options.warmup_steps,
            ignore=options.ignore,
            thresholds=dict(options.thresholds),
        )
        self._lead = Lead(self._name, meta, options, channel, self._sinks, self.faults)
        return self._lead


def _script() -> str:
    path = sys.argv[0] if sys.argv else ""
    folder, name = os.path.split(path)
    return (os.path.basename(folder) if name == "__main__.py" else name).encode(errors="replace").decode()


def _forget_in_child() -> None:
    """A forked loader worker inherits the wrappers, and the training thread's identity with them."""
    global _running
    if _running is not None:
        _running.meter.recorder.thread = None
        _running = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
