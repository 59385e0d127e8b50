"""Diagnoses the run so far on rank 0, and hands the result to the log, the run folder and the sinks."""

import dataclasses
import time
from collections.abc import Sequence

from msgspec.structs import replace

from ..analyse.functions import those_read
from ..analyse.run import Run
from ..background import left_until
from ..diagnose.catalogue import built_in_rules
from ..diagnose.ended import EndedFaults
from ..diagnose.report import make_report
from ..present.update import Update
from ..records.report import Report
from .announcer import Announcer
from .faults import Faults
from .folder_outlet import FolderOutlet
from .options import Options
from .sink_outlet import SinkOutlet

# At the end of the run, the sinks wait this long at most for the folder, whose files they may upload.
DISK_WAIT_S = 1.0


class Publisher:
    def __init__(self, name: str, options: Options, sinks: Sequence[SinkOutlet], faults: Faults) -> None:
        self.run: Run | None = None
        self.report: Report | None = None
        self.folder = FolderOutlet(options.output_dir, name, round(options.max_disk_mb * 2**20), faults)
        self.announcer = Announcer(options.rules)
        self._rules, self._sinks, self._faults = options.rules, sinks, faults
        self._ended = EndedFaults()

    def publish(self, run: Run, now: float, deadline: float | None = None) -> None:
        """A `deadline` makes this the last time."""
        final = deadline is not None
        if deadline is not None:
            self.folder.flush(min(DISK_WAIT_S, left_until(deadline)))
        report = self._report(run)
        if self._ended.update(run, report.findings):
            report = self._report(run)
        self.run, self.report = run, report
        own = [finding for finding in report.findings if finding.rule not in built_in_rules()]
        meta = replace(
            run.meta,
            heard_at=round(time.time(), 1),
            profiles=those_read(run.meta.profiles),
            recorded=(*self._ended.findings, *own),
        )
        self.folder.write(meta, run.series, report)
        said = self.announcer.announce(report, run, now, final)
        self._ended.watch(run, said)
        if deadline is not None:
            self.folder.flush(min(DISK_WAIT_S, left_until(deadline)))
        update = Update(report=report, step=run.steps, scalars={}, new_findings=said, final=final, run=run)
        for sink in self._sinks:
            sink.write(update)

    def _report(self, run: Run) -> Report:
        if ended := self._ended.findings:
            run = dataclasses.replace(run, meta=replace(run.meta, recorded=ended))
        return make_report(
            run,
            own_rules=self._rules,
            notes=self.folder.notes,
            run_dir=str(path) if (path := self.folder.path) else None,
            failed=lambda rule, error: self._faults.warn(f"skips the rule {rule}", error),
        )
