"""The job has stopped making progress. The watchdog raises this one; `diagnose.hangs` explains it."""

from collections.abc import Iterator

from ...analyse.run import Run
from ..rule import Cause, Rule


class Hang(Rule):
    name = "hang"
    immediate = True
    detects = (
        "No rank has made progress for `hang_timeout`. While the job is still stuck, it says which ranks "
        "wait in which collective, where the others are, and their Python stacks. It tells apart a rank "
        "stuck in its own code, ranks in different collectives or with different batch counts, a rank that "
        "died or froze, and all ranks in one collective. It never ends the job, and it says so if progress "
        "resumes."
    )
    matters = "Otherwise a hang ends in a timeout, minutes later, that names nobody."
    fix = "Start from the stack of the rank that the others are waiting for."
    false_alarms = (
        "The first time that a job does something long without a sign of progress, such as a huge checkpoint."
    )
    unseen_on_hardware = "Hangs under NCCL, where waiting ranks are known by their count of collectives."

    def check(self, run: Run) -> Iterator[Cause]:
        # A hang leaves no step records, so its finding is kept in the run's metadata instead.
        return iter(())
