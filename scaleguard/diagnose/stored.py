"""The diagnosis of a run folder, recomputed from its records."""

import os

from ..analyse.analysis import Analysis
from ..analyse.run import Run
from ..analyse.stages import find_stages
from ..errors import ScaleGuardError
from ..records.meta import RunMeta
from ..records.report import Report
from ..storage.reader import RunFolder
from .report import make_report


class Follower:
    """Diagnoses one run again and again, and reads each of its records once."""

    def __init__(self, meta: RunMeta) -> None:
        self._analysis = Analysis(meta.world_size, meta.warmup_steps)
        self._reached = 0

    def run(self, folder: RunFolder) -> Run:
        stages = find_stages(folder.meta.world_size, folder.meta.ranks)
        for block in folder.blocks(since=self._reached):
            self._analysis.add(block, stages)
            self._reached = block.first_step + block.stands_for
        return self._analysis.run(folder.meta, folder.series())


def diagnose_folder(folder: RunFolder, follower: Follower | None = None) -> tuple[Run, Report]:
    reported = folder.reported_steps()  # Read before the records, since a live run adds to both.
    run = (follower or Follower(folder.meta)).run(folder)
    if reported > 0 and not run.steps and not folder.notices:
        raise ScaleGuardError(
            f"{folder.path} has no step records (steps-*.bin), though its report counts {reported:,} steps"
        )
    notes = list(folder.notices)
    if reported > run.steps:
        notes.append(f"The records hold {run.steps:,} of the {reported:,} steps that report.json counts.")
    if folder.meta.is_live:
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
