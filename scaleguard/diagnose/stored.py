"""The diagnosis of a run folder, recomputed from its records."""

import os

from ..analyse.analysis import Analysis
from ..analyse.run import Run
from ..analyse.stages import find_stages
from ..errors import ScaleGuardError
from ..records.report import Report
from ..storage.reader import RunFolder
from .report import make_report


def diagnose_folder(folder: RunFolder) -> tuple[Run, Report]:
    analysis = Analysis(folder.meta.world_size, folder.meta.warmup_steps)
    reported = folder.reported_steps()  # first, since a live run adds to both
    stages = find_stages(folder.meta.world_size, folder.meta.ranks)
    for block in folder.blocks():
        analysis.add(block, stages)
    run = analysis.run(folder.meta, folder.series())
    if reported > 0 and not run.steps and not folder.notices:
        raise ScaleGuardError(
            f"{folder.path} has no step records (steps-*.bin), though its report counts {reported:,} steps"
        )
    notes = list(folder.notices)
    if reported > run.steps:
        notes.append(f"The records hold {run.steps:,} of the {reported:,} steps that report.json counts.")
    if folder.meta.state == "running" and not folder.meta.endings:
        notes.append(
            "The run is still going."
            if folder.is_alive
            else "The run is still going, or was killed just now."
        )
    return run, make_report(run, notes=notes, run_dir=str(folder.path))


def read_report(run: str | os.PathLike[str]) -> Report:
    """Diagnose a stored run, as `scaleguard report` does. A folder of runs gives the newest.

    Raises ScaleGuardError where the run is missing, damaged or of a newer format.
    """
    return diagnose_folder(RunFolder(run))[1]
