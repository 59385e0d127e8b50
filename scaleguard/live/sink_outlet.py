"""Hands rank 0's updates to one sink, on a worker of its own."""

import contextlib
import threading
import time
from dataclasses import replace
from typing import Protocol

from ..analyse.totals import Totals
from ..background import Worker, left_until, within
from ..background.requests import last_answer_due
from ..background.retry import Retry
from ..present.scalars import scalars_since
from ..present.update import Sink, Update
from ..records.report import Alert, Finding
from .faults import Faults

BLOCKED_S = 30.0
# No later update makes up for the last one, so it is tried again after each of these pauses.
LAST_PAUSES_S = (0.1, 0.4)
MAX_UNSENT_FINDINGS = 256


class Outlet(Protocol):
    """Delivers rank 0's updates on another thread."""

    def write(self, update: Update) -> None: ...

    def close_soon(self) -> None: ...

    def wait(self, deadline: float) -> bool: ...

    def close_now(self, limit_s: float) -> None: ...


class SinkOutlet:
    def __init__(self, sink: Sink, faults: Faults) -> None:
        self._sink, self._faults = sink, faults
        self._name = type(sink).__name__
        self._retry = Retry()
        self._unsent: list[Finding] = []  # of the updates on which the sink raised
        # It is taken once and never released, so that the sink is closed only once.
        self._closing = threading.Lock()
        self._missed: list[Finding] = []
        self._unsent_alerts: list[Alert] = []
        self._missed_alerts: list[Alert] = []
        self._logged: Totals | None = None
        self._worker = Worker(
            self._name, lambda error: self._warn(f"could not close the sink {self._name}", error)
        )

    def write(self, update: Update) -> None:
        """Queues `update`.

        A busy or failing sink skips it, and the next one includes its steps and findings.
        """
        self._missed += update.new_findings
        self._missed_alerts = [*self._missed_alerts, *update.alerts][-MAX_UNSENT_FINDINGS:]
        if (self._worker.backlog or not self._retry.due) and not update.final:
            if self._worker.stuck_s > BLOCKED_S:
                self._warn(f"is waiting for the sink {self._name}, which blocks; it misses updates meanwhile")
        else:
            update = replace(update, new_findings=self._missed, alerts=self._missed_alerts)
            self._missed, self._missed_alerts = [], []
            self._worker.submit(lambda: self._write(update))

    def close_soon(self) -> None:
        """Have the sink closed after the updates that it has been given. A second call does nothing."""
        self._worker.submit(self._close)
        self._worker.stop()

    def wait(self, deadline: float) -> bool:
        """Returns whether the sink was closed by `deadline`."""
        if getattr(self._sink, "_is_an_endpoint", False):
            deadline = min(deadline, last_answer_due(self._worker, has_failed=bool(self._retry.failures)))
        waited_s = left_until(deadline)
        if not (done := self._worker.close(deadline)):
            self._warn(
                f"gave up on the sink {self._name}, which still blocked {waited_s:.0f} s after the run"
            )
        return done

    def close_now(self, limit_s: float) -> None:
        """Close a sink whose `write` has never returned, since the process is about to end."""
        if not self._closing.locked():
            with contextlib.suppress(Exception):  # A warning about this sink has been logged already.
                within(limit_s, self._close)

    def _write(self, update: Update) -> None:
        run, findings = update.run, [*self._unsent, *update.new_findings][-MAX_UNSENT_FINDINGS:]
        alerts = [*self._unsent_alerts, *update.alerts][-MAX_UNSENT_FINDINGS:]
        for pause_s in (0.0, *(LAST_PAUSES_S if update.final else ())):
            time.sleep(pause_s)
            if self._closing.locked():
                return
            try:
                has_scalars = run.warmed_up or update.final
                scalars = (
                    scalars_since(self._logged, run, update.report, update.goodput) if has_scalars else {}
                )
                self._sink.write(replace(update, scalars=scalars, new_findings=findings, alerts=alerts))
            except BaseException as error:  # A user's sink may call sys.exit().
                self._unsent, self._unsent_alerts = findings, alerts
                self._retry.failed()
                self._warn(f"could not log to the sink {self._name}, and keeps trying", error)
            else:
                if self._retry.failures:
                    self._faults.recovered(f"logs to the sink {self._name} again")
                self._retry, self._unsent, self._unsent_alerts = Retry(), [], []
                self._logged = run.totals if run.warmed_up else None
                return

    def _close(self) -> None:
        if self._closing.acquire(blocking=False):
            self._sink.close()

    def _warn(self, what: str, error: BaseException | None = None) -> None:
        self._faults.warn(what, error, once_per=f"sink {id(self)}")
