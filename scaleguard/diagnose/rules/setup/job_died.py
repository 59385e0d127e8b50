"""Reports a job whose processes ended without an exception or an exit, as when they are killed."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records.launch import DIED, SILENT
from ....records.report import Finding
from ...endings import death_sentence, step_of
from ...rule import Rule


class JobDied(Rule):
    name = "job-died"
    immediate = True
    detects = (
        "A rank ended in mid-run without an exception: it was killed, it crashed in native code, or it "
        "called `os._exit`. It gives the step and, where a peer saw it, the rank that went first. On rank "
        "0's machine that is known at once, and elsewhere after two minutes without a sign of life."
    )
    matters = "The steps before a kill look healthy, and a killed process cannot say what happened."
    fix = (
        "Look in the launcher's log for the signal, and in `dmesg` or the scheduler's record for an "
        "out-of-memory kill, a time limit or a pre-emption."
    )
    false_alarms = (
        "A job that you ended with SIGTERM, or a plain loop under `scaleguard run` that leaves by "
        "`os._exit`. Read from another machine: a frozen job, or a copy of a live run's folder."
    )

    def check(self, run: Run) -> Iterator[Finding]:
        if death := next((one for one in run.meta.endings if one.how in (DIED, SILENT)), None):
            # A rank that a launcher ended after another one's exception is no culprit.
            is_cause = death == run.meta.endings[0]
            yield Finding(
                rule=self.name,
                severity="critical",
                ranks=list(death.ranks) if is_cause else [],
                since_step=step_of(run, death),
                message=death_sentence(run),
                evidence={"step": step_of(run, run.meta.endings[0]), "certain": death.how == DIED},
                fix=self.fix if is_cause else "Read the traceback of the rank that ended first.",
            )
