"""Diagnoses the run so far on rank 0, and hands the result to the log, the run folder and the sinks."""

import dataclasses
import time
from collections.abc import Sequence

from msgspec.structs import replace

from ..analyse.functions import those_read
from ..analyse.run import Run
from ..background import left_until
from ..diagnose.catalogue import built_in_rules
from ..diagnose.model.words import WHILE_IT_LASTED
from ..diagnose.report import make_report
from ..present.update import Update
from ..records.goodput import Goodput
from ..records.lineage import Lineage
from ..records.report import Finding, Report
from .announcer import Announcer
from .faults import Faults
from .folder_outlet import FolderOutlet
from .options import Options
from .restarts import Restarts
from .sink_outlet import Outlet

# At the end of the run, the sinks wait this long at most for the folder, whose files they may upload.
DISK_WAIT_S = 1.0
MAX_ENDED = 8


class Publisher:
    def __init__(self, name: str, options: Options, sinks: Sequence[Outlet], faults: Faults) -> None:
        self.run: Run | None = None
        self.report: Report | None = None
        self.goodput: Goodput | None = None
        self._lineage, self._restarts = Lineage(), Restarts(faults)
        self.folder = FolderOutlet(options.output_dir, name, round(options.max_disk_mb * 2**20), faults)
        self.announcer = Announcer(options.rules)
        self._rules, self._sinks, self._faults = options.rules, sinks, faults
        self._ended: tuple[Finding, ...] = ()

    def note_lineage(self, lineage: Lineage) -> None:
        if lineage is not self._lineage:
            self._lineage = lineage
            self.folder.write_lineage(lineage)

    def publish(self, run: Run, now: float, deadline: float | None = None) -> None:
        """A `deadline` makes this the last time."""
        final = deadline is not None
        if deadline is not None:
            self.folder.flush(min(DISK_WAIT_S, left_until(deadline)))
        report = self._report(run)
        # A short fault that has ended will drop out of the sample of rounds, so it is recorded.
        ended = [f for f in report.findings if WHILE_IT_LASTED in f.evidence and f.rule in built_in_rules()]
        self._ended = tuple(sorted(ended, key=lambda finding: finding.until_step or 0)[-MAX_ENDED:])
        self.run, self.report = run, report
        own = [finding for finding in report.findings if finding.rule not in built_in_rules()]
        meta = replace(
            run.meta,
            heard_at=round(time.time(), 1),
            profiles=those_read(run.meta.profiles),
            recorded=(*self._ended, *own),
        )
        self.folder.write(meta, run.series, report)
        said, alerts = self.announcer.announce(report, run, now, final)
        if deadline is not None:
            self.folder.flush(min(DISK_WAIT_S, left_until(deadline)))
        self.goodput = self._restarts.goodput(run, report, self._lineage, final)
        first_count = self._lineage.first_count
        update = Update(
            report=report,
            step=run.steps,
            scalars={},
            new_findings=said,
            final=final,
            run=run,
            alerts=alerts,
            open_findings=self.announcer.open.findings,
            job_step=None if first_count is None else first_count + run.meta.progress.counted,
            goodput=self.goodput,
        )
        for sink in self._sinks:
            sink.write(update)

    def _report(self, run: Run) -> Report:
        if self._ended:
            run = dataclasses.replace(run, meta=replace(run.meta, recorded=self._ended))
        return make_report(
            run,
            own_rules=self._rules,
            notes=self.folder.notes,
            run_dir=str(path) if (path := self.folder.path) else None,
            failed=lambda rule, error: self._faults.warn(f"skips the rule {rule}", error),
        )
