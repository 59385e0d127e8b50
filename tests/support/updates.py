"""A simulated job as a sink sees it: an update after each exchange, with a run folder that grows."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from scaleguard.analyse.analysis import Analysis
from scaleguard.diagnose.report import make_report
from scaleguard.present.scalars import scalars_since
from scaleguard.present.update import Update
from scaleguard.storage.writer import RunWriter, new_folder
from tests.support.simulated import Job


def updates(
    job: Job, output_dir: Path | None, name: str = "20250101-000000", every: int = 20
) -> Iterator[Update]:
    writer = output_dir and RunWriter(new_folder(Path(output_dir), name), 2**28)
    finished = job.meta
    running = msgspec.structs.replace(finished, state="running")
    analysis = Analysis(job.world_size, finished.warmup_steps)
    said, earlier = set(), None
    for block in job.blocks(every):
        analysis.add(block)
        final = block.first_step + len(block.rows) == job.steps
        run = analysis.run(finished if final else running)
        report = make_report(run, run_dir=writer and str(writer.folder))
        if writer:
            writer.append(block)
            writer.write_meta(run.meta)
            writer.write_report(report)
        new = [f for f in report.findings if f.severity != "info" and f.rule not in said]
        said.update(finding.rule for finding in new)
        scalars = scalars_since(earlier, run, report)
        earlier = run.totals if run.warmed_up else None
        yield Update(report=report, step=run.steps, scalars=scalars, new_findings=new, final=final, run=run)


def feed(sink, job: Job, output_dir: Path | None, **options) -> Update:
    """Run `job` through `sink`, and return the last update."""
    for update in updates(job, output_dir, **options):
        sink.write(update)
    sink.close()
    return update
