"""Diagnoses the run so far on rank 0, and hands the result to the log, the run folder and the sinks."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..analyse.run import Run
from ..analyse.totals import Totals
from ..diagnose.report import make_report
from ..present.scalars import scalars_since
from ..present.update import Sink, Update
from ..records.meta import Baseline, RunMeta
from ..records.report import Finding, Report
from ..scaling.history import find_baseline
from .announcer import Announcer
from .faults import Faults
from .options import Options
from .outlets import FolderOutlet, SinkOutlet
from .worker import left_until

# Of the end of the run, what a slow disk may take from the sinks.
DISK_WAIT_S = 1.0


class Publisher:
    def __init__(self, name: str, options: Options, sinks: Sequence[Sink], faults: Faults) -> None:
        self.run: Run | None = None
        self.report: Report | None = None
        self.baseline: Baseline | None = None
        self.folder = FolderOutlet(options.output_dir, name, round(options.max_disk_mb * 2**20), faults)
        self._options, self._faults = options, faults
        self._sinks = [SinkOutlet(sink, faults) for sink in sinks]
        self._announcer = Announcer(options.rules)
        self._logged: Totals | None = None
        self._looked_back = False

    def look_back(self, meta: RunMeta, wait_s: float) -> None:
        """Look for earlier runs of this job, once."""

        def job() -> None:
            try:
                named, output_dir = self._options.baseline, self._options.output_dir
                self.baseline = find_baseline(output_dir, meta, named=named, own_folder=self.folder.path)
            except Exception as error:
                self._faults.warn("cannot compare this run with earlier ones", error)

        if not self._looked_back:
            self._looked_back = True
            self.folder.worker.submit(job).wait(wait_s)

    def publish(self, run: Run, said: list[Finding], now: float, deadline: float | None = None) -> None:
        """`said` are findings that were logged since the last time. A `deadline` makes this the last."""
        final, rules, folder = deadline is not None, self._options.rules, self.folder.path
        report = make_report(
            run,
            own_rules=rules,
            run_dir=str(folder) if folder else None,
            failed=lambda rule, error: self._faults.warn(f"skips the rule {rule}", error),
        )
        self.run, self.report = run, report
        own = [finding for finding in report.findings if any(finding.rule == rule.name for rule in rules)]
        self.folder.write(replace(run.meta, recorded=(*run.meta.recorded, *own)), report)
        # Until every rank has been heard of, a mistake that all of them make would be laid on a few.
        if final or len(run.meta.ranks) + len(run.meta.absent) >= run.world_size:
            said = said + self._announcer.announce(report.findings, run, now, final)
        if deadline is not None:
            self.folder.worker.submit(lambda: None).wait(min(DISK_WAIT_S, left_until(deadline)))
        if self._sinks:
            scalars = scalars_since(self._logged, run, report) if run.warmed_up or final else {}
            self._logged = run.totals if run.warmed_up else None
            update = Update(
                report=report, step=run.steps, scalars=scalars, new_findings=said, final=final, run=run
            )
            for sink in self._sinks:
                sink.write(update)

    def close(self, deadline: float) -> None:
        self.folder.close(deadline)
        for sink in self._sinks:
            sink.close(deadline)
