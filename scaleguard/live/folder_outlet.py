"""Writes rank 0's run folder, on a worker of its own."""

import contextlib
from collections import deque
from pathlib import Path

from ..analyse.series import Series
from ..background import Worker, done_within
from ..background.retry import Retry
from ..paths import hide_from_git
from ..records import wording
from ..records.lineage import Lineage
from ..records.meta import RunMeta
from ..records.report import Report
from ..records.steps import Block
from ..storage.presence import Presence
from ..storage.writer import RunWriter, new_folder
from .faults import Faults

# This many bytes of steps may wait for a disk that is slow or failing. Past that, the oldest are lost.
MAX_WAITING_BYTES = 16 * 2**20


class FolderOutlet:
    """What cannot be written is kept, and tried again after a pause."""

    def __init__(self, output_dir: Path, name: str, cap_bytes: int, faults: Faults) -> None:
        self._output_dir, self._name, self._cap_bytes, self._faults = output_dir, name, cap_bytes, faults
        self._writer: RunWriter | None = None
        self._presence: Presence | None = None
        self._has_ending = False  # whether run.json says how the run ended
        self._blocks: deque[Block] = deque()
        self._documents: deque[tuple[RunMeta, Series, Report]] = deque(maxlen=1)
        self._lineage: Lineage | None = None
        self._written_lineage: Lineage | None = None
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

    def write_lineage(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self._write_soon()

    def flush(self, wait_s: float) -> None:
        """Try to write all that waits, even if the last try has only just failed."""
        done_within(self._worker.submit(self._write), wait_s)

    def close(self, deadline: float) -> None:
        self._worker.submit(self._leave)
        if not self._worker.close(deadline):
            self._warn(TimeoutError("the disk does not answer"))

    def give_up(self, wait_s: float) -> None:
        """Marks the run as over without its last report, so that readers do not take it for killed."""
        done_within(self._worker.submit(self._leave), wait_s)

    def _leave(self) -> None:
        if self._presence:
            self._presence.close(self._has_ending)

    def _write_soon(self) -> None:
        if self._retry.due and self._worker.backlog < 2:
            self._worker.submit(self._write)

    def _write(self) -> None:
        try:
            self._write_waiting(self._open())
        except OSError as error:
            self._retry.failed()
            self._warn(error)
        else:
            if self._retry.failures:
                self._retry = Retry()
                lost = wording.count(self._dropped_steps, "step") if self._dropped_steps else "nothing"
                self._faults.recovered(f"writes the run folder again, and has lost {lost}")

    def _open(self) -> RunWriter:
        """Makes the folder, and makes it again if it was deleted."""
        if self._writer is None:
            self._writer = RunWriter(new_folder(self._output_dir, self._name), self._cap_bytes)
        elif not (self._presence and self._presence.exists):
            if presence := self._presence:
                self._presence = self._written_lineage = None
                presence.close(has_ending=False)
                self._faults.warn(f"makes its run folder again, since {self._writer.folder} was deleted")
            self._writer.folder.mkdir(parents=True, exist_ok=True)
            hide_from_git(self._writer.folder)
        self._presence = self._presence or Presence(self._writer.folder)
        return self._writer

    def _write_waiting(self, writer: RunWriter) -> None:
        if (lineage := self._lineage) and lineage is not self._written_lineage:
            writer.write_lineage(lineage)
            self._written_lineage = lineage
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
            self._has_ending = meta.state != "running"
            writer.write_series(series)
            writer.write_report(report)

    def _warn(self, error: BaseException) -> None:
        self._faults.warn(f"cannot write the run folder in {self._output_dir}, and keeps trying", error)
