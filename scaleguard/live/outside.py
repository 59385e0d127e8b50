"""Explains a hang before or after training, from the statuses that the ranks post to their store."""

import contextlib
import os
import shutil
import time
from datetime import datetime, timezone
from pathlib import Path

from msgspec.structs import replace

from ..analyse.analysis import Analysis
from ..background import Worker, done_within
from ..diagnose.report import make_report
from ..exchange.posts import SILENT_TURNS, Post, Posts
from ..measure.facts.environment import host_and_node, launcher_variables
from ..measure.facts.program import script_name
from ..records.facts import RankFacts
from ..records.launch import HUNG, Ending
from ..records.lineage import Lineage
from ..records.meta import MAX_WORLD_SIZE, RunMeta
from ..records.packet import AGENTS_RENDEZVOUS, RENDEZVOUS, Stall, Status
from ..storage.presence import Presence
from ..storage.writer import RunWriter, new_folder
from .alerts.webhook import Webhook
from .announcer import say
from .faults import Faults
from .hang_exit import ends_the_job, exit_process
from .meeting import Meeting
from .options import Options
from .schedule import HEARTBEAT_S
from .stalls import Stalls, stall_alone, stall_of

# A rank whose program holds the GIL can take this long over a post, however short the turns are.
SLOW_POST_S = 5.0


class OutsideHangs:
    """One rank's check for hangs, every `period_s`. It is replaced when the rank's `Meeting` changes."""

    def __init__(self, meeting: Meeting, options: Options, period_s: float, lineage: Lineage) -> None:
        self.meeting, self._lineage = meeting, lineage
        self.has_speaker = False
        self._options, self._period_s = options, period_s
        self._host = host_and_node(os.environ)[0]
        together = meeting.world_size > 1 and meeting.store is not None
        self._posts = Posts(meeting.store, meeting.rank) if together else None
        self._worker = Worker("posts")
        self._turns = self._unanswered = 0
        self._heard: dict[int, tuple[Post, int]] = {}  # by rank: its post, and the turn in which that was new
        self._alive: set[int] = set()  # the ranks whose post has been seen to change
        self._stalls = Stalls()
        self._writer: RunWriter | None = None
        self._presence: Presence | None = None
        self._webhook: Webhook | None = None
        self._written_at = self._began_at = 0.0

    def take_turn(self, status: Status, training: bool, now: float) -> None:
        self._turns += 1
        self.notice_progress(now - status.idle_s)
        # Rank 0 gets the first chance to report the hang, since its log is the one that people read.
        patience_s = status.limit_s + self._period_s * bool(self.meeting.rank)
        is_stuck = (status.idle_s >= patience_s or status.is_overdue) and not (training or status.may_be_done)
        posts = self._exchange(status, is_stuck)
        if is_stuck and not self._stalls.ongoing and (stall := self._stall(status, posts)):
            self._stalls.begin(stall, now - status.idle_s)
            self._began_at = time.time() - status.idle_s
            self._tell(is_last=(must_exit := ends_the_job(stall, self._options)))
            if must_exit:
                self._close_webhook()
                exit_process()
        elif self._stalls.ongoing and now - self._written_at > HEARTBEAT_S:
            self._tell(aloud=False)

    def notice_progress(self, moved_at: float) -> None:
        if self._stalls.ongoing:
            self._stalls.end_if_moved(moved_at)
            if not self._stalls.ongoing:
                self._tell()

    def close(self) -> None:
        self.notice_progress(time.monotonic())
        if self._posts:
            self._worker.submit(self._posts.close)
        self._worker.close(time.monotonic() + self._period_s / 4)
        self._close_webhook()

    def _close_webhook(self) -> None:
        if self._webhook:
            self._webhook.close()

    def _exchange(self, status: Status, is_stuck: bool) -> dict[int, Post] | None:
        """Post this rank's status. Returns all ranks' posts if this rank is the one to report the hang."""
        if (posts := self._posts) is None:
            return None

        def job() -> dict[int, Post] | None:
            posts.post(Post(number=self._turns, host=self._host, status=status))
            if not is_stuck:
                posts.stop_speaking()
                self.has_speaker = posts.has_speaker()
            elif posts.become_speaker():
                return posts.read(min(self.meeting.world_size, MAX_WORLD_SIZE))
            return None

        future = None if self._worker.backlog else self._worker.submit(job)
        answered = future is not None and done_within(future, self._period_s) and not future.exception()
        self._unanswered = 0 if answered else self._unanswered + 1
        return future.result() if future and answered else None

    def _stall(self, own: Status, posts: dict[int, Post] | None) -> Stall | None:
        meeting = self.meeting
        rendezvous = (
            meeting.as_rendezvous(answers=posts is not None)
            if own.stage in (RENDEZVOUS, AGENTS_RENDEZVOUS)
            else None
        )
        if posts is None:
            if self._posts and self._unanswered < SILENT_TURNS:
                return None
            alone = stall_alone(meeting.rank, own, "no other rank can be seen", blames_rank_0=False)
            return replace(
                alone if meeting.world_size > 1 else stall_of({meeting.rank: own}), rendezvous=rendezvous
            )
        for rank, post in posts.items():
            if rank not in self._heard or self._heard[rank][0].number != post.number:
                self._alive |= {rank} & self._heard.keys()
                self._heard[rank] = post, self._turns
        silent_turns = max(SILENT_TURNS, SLOW_POST_S / self._period_s)
        silent = sorted(rank for rank in posts if self._turns - self._heard[rank][1] >= silent_turns)
        statuses = {rank: post.status for rank, post in posts.items() if rank not in silent}
        if statuses.keys() - self._alive - {meeting.rank}:  # A post may be left from before a restart.
            return None
        # Ranks that are past their first step explain a hang themselves.
        if any(status.step > 1 for status in statuses.values()):
            return None
        if not (own.is_overdue or all(status.is_stuck for status in statuses.values())):
            return None
        if not any(status.collective or status.stage == RENDEZVOUS for status in statuses.values()):
            statuses = {
                rank: replace(status, finished=status.may_be_done) for rank, status in statuses.items()
            }
        absent = [rank for rank in range(min(meeting.world_size, MAX_WORLD_SIZE)) if rank not in posts]
        if absent and not rendezvous and own.idle_s < SLOW_POST_S and not own.is_overdue:
            return None
        return replace(stall_of(statuses, silent, absent), rendezvous=rendezvous)

    def _tell(self, aloud: bool = True, is_last: bool = False) -> None:
        """Log the hang if `aloud`. While it lasts, keep a stepless run folder for `scaleguard report`."""
        hosts = {rank: post.host for rank, (post, _) in self._heard.items()} | {self.meeting.rank: self._host}
        launcher = launcher_variables(os.environ)
        meta = RunMeta(
            world_size=min(max(self.meeting.world_size, max(hosts) + 1), MAX_WORLD_SIZE),
            name=self._options.name,
            script=script_name(),
            started=datetime.fromtimestamp(self._began_at, timezone.utc).isoformat(timespec="seconds"),
            began_at=round(self._began_at, 3),
            heard_at=round(time.time(), 1),
            elapsed_s=round(time.time() - self._began_at, 3),
            state="failed" if is_last else "running",
            endings=(Ending(how=HUNG, ranks=(), step=0),) * is_last,
            ranks={
                rank: RankFacts(host=host, launcher=launcher if rank == min(hosts) else {})
                for rank, host in hosts.items()
            },
            stalls=self._stalls.as_of(time.monotonic())[-1:],
        )
        report = make_report(Analysis(meta.world_size, meta.warmup_steps).run(meta))
        if aloud:
            say(hang := next(finding for finding in report.findings if finding.is_hang))
            if self._options.webhook:
                self._webhook = self._webhook or Webhook(self._options, Faults(self.meeting.rank))
                self._webhook.tell_of_hang(hang, None, sorted({hosts[r] for r in hang.ranks if r in hosts}))
        self._written_at = time.monotonic()
        with contextlib.suppress(OSError):  # The log has it all.
            if self._stalls.ongoing:
                self._writer = writer = self._writer or RunWriter(self._new_folder(), 0)
                self._presence = self._presence or Presence(writer.folder)
                writer.write_lineage(self._lineage)
                writer.write_meta(meta)
                writer.write_report(replace(report, run_dir=str(writer.folder)))
            elif self._writer:  # Readers would otherwise take the folder for the newest run.
                writer, presence, self._writer, self._presence = self._writer, self._presence, None, None
                if presence:
                    presence.close(has_ending=True)
                shutil.rmtree(writer.folder)

    def _new_folder(self) -> Path:
        return new_folder(self._options.output_dir, f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-hang")
