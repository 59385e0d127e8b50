"""Where rank 0's results go: the run folder and the sinks, each on a worker of its own."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..present.update import Sink, Update
from ..records.meta import RunMeta
from ..records.report import Finding, Report
from ..records.steps import Block
from ..storage.writer import RunWriter, new_folder
from .faults import Faults
from .worker import Worker, left_until

# Ticks' worth of records that may wait for a slow disk.
MAX_DISK_BACKLOG = 16
BLOCKED_S = 30.0


class FolderOutlet:
    def __init__(self, output_dir: Path, name: str, cap_bytes: int, faults: Faults) -> None:
        self._output_dir, self._faults = output_dir, faults
        self._writer: RunWriter | None = None
        self._appending = True
        self.worker = Worker("folder", self._warn)

        def create() -> None:
            self._writer = RunWriter(new_folder(output_dir, name), cap_bytes)

        self.worker.submit(create).wait(1.0)

    @property
    def path(self) -> Path | None:
        return self._writer.folder if self._writer else None

    def append(self, blocks: list[Block]) -> None:
        def job(writer: RunWriter) -> None:
            # After a write that failed halfway, a further record would turn a torn end into damage.
            if self._appending:
                self._appending = False
                for block in blocks:
                    writer.append(block)
                self._appending = True

        if blocks:
            self._submit(job)

    def write(self, meta: RunMeta, report: Report) -> None:
        def job(writer: RunWriter) -> None:
            writer.write_meta(meta)
            writer.write_report(report)

        self._submit(job)

    def close(self, deadline: float) -> None:
        if not self.worker.close(deadline):
            self._warn(TimeoutError("the disk does not answer"))

    def _submit(self, job: Callable[[RunWriter], None]) -> None:
        if self.worker.backlog < MAX_DISK_BACKLOG:
            self.worker.submit(lambda: self._writer and job(self._writer))  # type: ignore[func-returns-value]
        else:
            self._warn(TimeoutError("the disk does not keep up"))

    def _warn(self, error: BaseException) -> None:
        self._faults.warn(f"cannot write the run folder in {self._output_dir}", error)


class SinkOutlet:
    def __init__(self, sink: Sink, faults: Faults) -> None:
        self._sink, self._faults = sink, faults
        self._name = type(sink).__name__
        self._dropped = False
        self._missed: list[Finding] = []
        self._worker = Worker(self._name, self._drop)

    def write(self, update: Update) -> None:
        """A busy sink misses the update, and gets its new findings with the next."""
        self._missed += update.new_findings
        if self._dropped:
            self._missed = []
        elif self._worker.backlog and not update.final:
            if self._worker.stuck_s > BLOCKED_S:
                self._warn(f"is waiting for the sink {self._name}, which blocks; it misses updates meanwhile")
        else:
            update, self._missed = replace(update, new_findings=self._missed), []
            self._worker.submit(lambda: self._dropped or self._sink.write(update))
        if update.final:
            self._worker.submit(self._sink.close)

    def close(self, deadline: float) -> None:
        waited_s = left_until(deadline)
        if not self._worker.close(deadline):
            self._warn(
                f"gave up on the sink {self._name}, which still blocked {waited_s:.0f} s after the run"
            )

    def _drop(self, error: BaseException) -> None:
        self._dropped = True
        self._warn(f"stopped logging to the sink {self._name}", error)

    def _warn(self, what: str, error: BaseException | None = None) -> None:
        self._faults.warn(what, error, once_per=f"sink {id(self)}")
