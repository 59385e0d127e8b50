"""One run, as far as its job's goodput needs it."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path

from ..analyse.progress import advanced, extended
from ..analyse.wall_time import START_UP
from ..diagnose.endings import LATEST_TIME, ending_words
from ..diagnose.hangs import cause_of, explain
from ..diagnose.stored import diagnose_folder
from ..errors import ScaleGuardError
from ..records.facts import RankFacts
from ..records.goodput import State
from ..records.launch import DIED, HUNG, SIGTERM, SILENT
from ..records.lineage import Lineage, Progress
from ..records.meta import RunMeta
from ..records.report import Finding, Report
from ..storage.documents import read_document
from ..storage.listing import start_of
from ..storage.reader import RunFolder
from ..storage.writer import META_FILE, REPORT_FILE


@dataclass(frozen=True)
class Attempt:
    path: Path
    meta: RunMeta
    lineage: Lineage
    progress: Progress
    findings: list[Finding]  # those that no other finding explains
    start_up_s: float  # what the report counts as start-up, which includes the slowness of the first steps
    is_alive: bool = False  # whether the run's lock is held, which proves that it is alive

    @classmethod
    def of(
        cls, path: Path, meta: RunMeta, lineage: Lineage, progress: Progress, report: Report, is_alive: bool
    ) -> "Attempt":
        start_up_s = sum(report.wall_time_s.get(part, 0.0) for part in START_UP)
        return cls(path, meta, lineage, progress, [one for one, _ in report.problems], start_up_s, is_alive)

    @property
    def facts(self) -> RankFacts:
        return self.meta.ranks[min(self.meta.ranks)] if self.meta.ranks else RankFacts()

    @cached_property
    def hosts(self) -> set[str]:
        return self.hosts_of(self.meta.ranks)

    def hosts_of(self, ranks: Iterable[int]) -> set[str]:
        """The hosts of `ranks`. For a pod this is the name of its node, where that is known."""
        known = (self.meta.ranks[rank] for rank in ranks if rank in self.meta.ranks)
        return {facts.node or facts.host for facts in known} - {""}

    @cached_property
    def began_at(self) -> float:
        return began_at(self.meta, self.path)

    @property
    def steps_ended_at(self) -> float:
        return self.began_at + self.progress.seconds

    @property
    def ended_at(self) -> float:
        """The last time at which the run is known to have been alive."""
        return max(self.steps_ended_at, self.began_at + self.meta.elapsed_s)

    @property
    def last_count(self) -> int | None:
        first = self.lineage.first_count
        return None if first is None else first + self.progress.counted

    @property
    def counts_per_s(self) -> float:
        return self.progress.counted / self.progress.working_s if self.progress.working_s else 0.0

    @cached_property
    def hang(self) -> Finding | None:
        """The hang that the run was still in when it ended."""
        return explain(stall, self.meta.host_by_rank) if (stall := self.meta.open_stall) else None

    @property
    def how(self) -> str | None:
        """The likeliest cause of its ending, as in `Ending.how`."""
        return self.meta.endings[0].how if self.meta.endings else None

    def state(self, is_last: bool = False) -> State:
        """The attempt's state. One without a recorded ending counts as killed if another has followed it."""
        if self.meta.state == "finished":
            return "finished"
        # Where a rank has raised or died, a hang of the others is only what came of that.
        follows_a_loss = self.hang and any(self.hang.evidence.get(key) for key in ("failed", "silent"))
        if self.how == HUNG or (self.hang and not (follows_a_loss and self.how)):
            return "hung"
        if self.meta.state == "running":
            return "running" if is_last else "killed"
        return "killed" if self.how in (DIED, SILENT, SIGTERM) else "failed"

    def ending(self, is_last: bool, step: int) -> str:
        """A sentence on how the attempt ended. `step` is the job's count after the last recorded step."""
        state, words = self.state(is_last), ending_words(self.meta, f"step {step + 1:,}")
        if state == "hung" and (stall := self.meta.open_stall):
            cause = cause_of(stall, self.meta.host_by_rank)
            return f"{cause} {words if self.how == HUNG else ''}".rstrip()
        if state == "killed" and self.meta.state == "running":
            return f"The records stop at step {step:,}, without an ending."
        return (
            "It left in order, and the job went on later." if state == "finished" and not is_last else words
        )


def began_at(meta: RunMeta, path: Path) -> float:
    """When a run's first step began, in seconds since 1970. Formats 1 and 2 have that only to the second."""
    if not 0 < (found := start_of(meta.started, meta.began_at)) < LATEST_TIME:
        raise ScaleGuardError(f"{path / META_FILE} does not say when the run began")
    return found


def clock_time(at: float) -> str:
    return datetime.fromtimestamp(min(max(at, 0), LATEST_TIME), timezone.utc).isoformat(timespec="seconds")


def read_attempt(folder: RunFolder) -> Attempt:
    """Reads a run as an attempt. Only step records that are newer than the sums in run.json are read."""
    progress = folder.meta.progress
    for block in folder.blocks(since=progress.steps):
        progress = advanced(progress, block)
    if endings := [ending.step for ending in folder.meta.endings[:1] if ending.how == DIED]:
        progress = extended(progress, endings[0] - 1)  # A peer has seen how far it got.
    try:
        report = read_document(folder.path / REPORT_FILE, Report)
    except ScaleGuardError:
        report = diagnose_folder(folder)[1]
    return Attempt.of(folder.path, folder.meta, folder.lineage(), progress, report, folder.is_alive)
