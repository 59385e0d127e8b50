"""The job has stopped making progress. `diagnose.hangs` explains each stall that was recorded."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records.report import HANG, Finding
from ...hangs import explain
from ...rule import Rule


class Hang(Rule):
    name = HANG
    immediate = True
    detects = (
        "No rank has made progress for `hang_timeout`. While the job is still stuck, it says which ranks "
        "wait in which collective, where the others are, and their Python stacks. It tells apart a rank "
        "stuck in its own code, ranks in different collectives or with different batch counts, a rank that "
        "skipped a backward pass, one that died or froze, and all ranks in one collective. It also covers "
        "the rendezvous, set-up, evaluation and the end of the job, and gives your own file and line "
        "first. It never ends the job, and it says so if progress resumes."
    )
    matters = "Otherwise a hang ends in a timeout, minutes later, that names nobody."
    fix = "Start from the stack of the rank that the others are waiting for."
    false_alarms = (
        "The first time that a job does something long without a sign of progress, such as a huge "
        "checkpoint or download."
    )
    unseen_on_hardware = (
        "Hangs under NCCL, where waiting ranks are known by the marks that their GPUs have not reached."
    )

    def check(self, run: Run) -> Iterator[Finding]:
        return (explain(stall, run.meta.host_by_rank) for stall in run.meta.stalls)
