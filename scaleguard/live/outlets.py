"""Where rank 0's results go: the run folder and the sinks, each on a worker of its own."""

import contextlib
import threading
from collections import deque
from dataclasses import replace
from pathlib import Path

from ..analyse.series import Series
from ..analyse.totals import Totals
from ..background import Worker, done_within, left_until, within
from ..background.retry import Retry
from ..present.scalars import scalars_since
from ..present.update import Sink, Update
from ..records import wording
from ..records.meta import RunMeta
from ..records.report import Finding, Report
from ..records.steps import Block
from ..storage.writer import RunWriter, new_folder
from .faults import Faults

# This many bytes of steps may wait for a disk that is slow or failing. Past that, the oldest are lost.
MAX_WAITING_BYTES = 16 * 2**20
BLOCKED_S = 30.0


class FolderOutlet:
    """What cannot be written is kept, and tried again after a pause."""

    def __init__(self, output_dir: Path, name: str, cap_bytes: int, faults: Faults) -> None:
        self._output_dir, self._name, self._cap_bytes, self._faults = output_dir, name, cap_bytes, faults
        self._writer: RunWriter | None = None
        self._blocks: deque[Block] = deque()
        self._documents: deque[tuple[RunMeta, Series, Report]] = deque(maxlen=1)
        self._dropped_steps = 0
        self._retry = Retry()
        self._worker = Worker("folder", self._warn)
        self.flush(1.0)

    @property
    def path(self) -> Path | None:
        return self._writer.folder if self._writer else None

    @property
    def wants_retry(self) -> bool:
        return bool(self._retry.failures and self._retry.due and not self._worker.backlog)

    @property
    def notes(self) -> list[str]:
        """What the report should say of steps that are missing from the folder."""
        failing = sum(block.stands_for for block in list(self._blocks)) if self._retry.failures else 0
        if not self._writer or not (steps := self._dropped_steps + failing):
            return []
        return [f"The records of {wording.count(steps, 'step')} could not be written to the run folder."]

    def append(self, blocks: list[Block]) -> None:
        waiting_bytes = sum(block.rows.nbytes for block in list(self._blocks))
        with contextlib.suppress(IndexError):  # The worker may have taken the rest meanwhile.
            while waiting_bytes > MAX_WAITING_BYTES:
                dropped = self._blocks.popleft()
                waiting_bytes -= dropped.rows.nbytes
                self._dropped_steps += dropped.stands_for
                self._warn(TimeoutError("the disk does not keep up"))
        if blocks:
            self._blocks += blocks
            self._write_soon()

    def write(self, meta: RunMeta, series: Series, report: Report) -> None:
        self._documents.append((meta, series, report))
        self._write_soon()

    def flush(self, wait_s: float) -> None:
        """Try to write all that waits, even if the last try has only just failed."""
        done_within(self._worker.submit(self._write), wait_s)

    def close(self, deadline: float) -> None:
        if not self._worker.close(deadline):
            self._warn(TimeoutError("the disk does not answer"))

    def _write_soon(self) -> None:
        if self._retry.due and self._worker.backlog < 2:
            self._worker.submit(self._write)

    def _write(self) -> None:
        try:
            if self._writer is None:
                self._writer = RunWriter(new_folder(self._output_dir, self._name), self._cap_bytes)
            self._write_waiting(self._writer)
        except OSError as error:
            self._retry.failed()
            self._warn(error)
        else:
            if self._retry.failures:
                self._retry = Retry()
                lost = wording.count(self._dropped_steps, "step") if self._dropped_steps else "nothing"
                self._faults.recovered(f"writes the run folder again, and has lost {lost}")

    def _write_waiting(self, writer: RunWriter) -> None:
        while self._blocks:
            block = self._blocks.popleft()
            try:
                writer.append(block)
            except OSError:
                self._blocks.appendleft(block)
                raise
        # The next diagnosis replaces these, so they need not be kept after a failure.
        if self._documents:
            meta, series, report = self._documents.pop()
            writer.write_meta(meta)
            writer.write_series(series)
            writer.write_report(report)

    def _warn(self, error: BaseException) -> None:
        self._faults.warn(f"cannot write the run folder in {self._output_dir}, and keeps trying", error)


class SinkOutlet:
    def __init__(self, sink: Sink, faults: Faults) -> None:
        self._sink, self._faults = sink, faults
        self._name = type(sink).__name__
        self._dropped = False
        self._closing = threading.Lock()  # Whoever takes this calls the sink's `close`, and never frees it.
        self._missed: list[Finding] = []
        self._logged: Totals | None = None
        self._worker = Worker(self._name, self._drop)

    def write(self, update: Update) -> None:
        """A busy sink misses the update. The next one covers its steps and its new findings too."""
        self._missed += update.new_findings
        if self._dropped:
            self._missed = []
        elif self._worker.backlog and not update.final:
            if self._worker.stuck_s > BLOCKED_S:
                self._warn(f"is waiting for the sink {self._name}, which blocks; it misses updates meanwhile")
        else:
            update, self._missed = replace(update, new_findings=self._missed), []
            self._worker.submit(lambda: self._write(update))

    def close_soon(self) -> None:
        """Have the sink closed after the updates that it has been given. A second call does nothing."""
        self._worker.submit(self._close)
        self._worker.stop()

    def wait(self, deadline: float) -> bool:
        """Returns whether the sink was closed by `deadline`."""
        waited_s = left_until(deadline)
        if not (done := self._worker.close(deadline)):
            self._warn(
                f"gave up on the sink {self._name}, which still blocked {waited_s:.0f} s after the run"
            )
        return done

    def close_now(self, limit_s: float) -> None:
        """Close a sink whose `write` has never returned, since the process is about to end."""
        if not self._closing.locked():
            with contextlib.suppress(Exception):  # The sink has had its warning.
                within(limit_s, self._close)

    def _write(self, update: Update) -> None:
        if self._dropped or self._closing.locked():
            return
        run = update.run
        scalars = scalars_since(self._logged, run, update.report) if run.warmed_up or update.final else {}
        self._logged = run.totals if run.warmed_up else None
        self._sink.write(replace(update, scalars=scalars))

    def _close(self) -> None:
        if self._closing.acquire(blocking=False):
            self._sink.close()

    def _drop(self, error: BaseException) -> None:
        self._dropped = True
        self._warn(f"stopped logging to the sink {self._name}", error)

    def _warn(self, what: str, error: BaseException | None = None) -> None:
        self._faults.warn(what, error, once_per=f"sink {id(self)}")
