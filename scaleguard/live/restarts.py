"""Keeps the goodput of a job whose run is not its first attempt."""

from concurrent.futures import Future
from pathlib import Path

from ..analyse.run import Run
from ..background import Worker, done_within
from ..goodput.account import account
from ..goodput.attempt import Attempt
from ..goodput.folder import earlier_attempts
from ..goodput.joining import may_be_a_restart
from ..records.goodput import Goodput
from ..records.lineage import Lineage
from ..records.report import Report
from .faults import Faults

# Each diagnosis waits this long at most for the search, and the last one for longer.
WAIT_S, LAST_WAIT_S = 0.05, 0.5


class Restarts:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._earlier: Future[list[Attempt]] | None = None

    def goodput(self, run: Run, report: Report, lineage: Lineage, final: bool) -> Goodput | None:
        """The earlier attempts are looked for once, in the background, when warm-up is over."""
        if not (report.run_dir and run.meta.began_at and (run.warmed_up or final)):
            return None
        own = Attempt.of(Path(report.run_dir), run.meta, lineage, run.meta.progress, report, is_alive=False)
        if self._earlier is None:
            if not may_be_a_restart(own):
                return None
            worker = Worker("attempts", self._warn)
            self._earlier = worker.submit(lambda: earlier_attempts(own, own.path.parent))
            worker.stop()
        found = self._earlier
        if (
            not done_within(found, LAST_WAIT_S if final else WAIT_S)
            or found.exception()
            or not found.result()
        ):
            return None
        try:
            return account([*found.result(), own])
        except Exception as error:
            self._warn(error)
            return None

    def _warn(self, error: BaseException) -> None:
        self._faults.warn("cannot join this run with the job's earlier attempts", error)
