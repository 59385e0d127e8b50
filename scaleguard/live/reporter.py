"""The tick of every rank but 0: it sends its packet, and reports a hang itself only if rank 0 cannot."""

import math
import os
import time
from pathlib import Path

from ..background import Worker, left_until
from ..diagnose.grading import grade
from ..diagnose.hangs import explain
from ..diagnose.rules.setup.missing_ranks import MissingRanks, missing
from ..exchange.sender import Sender
from ..exchange.stores import Store
from ..measure.facts.job import Job
from ..records.packet import Packet, Stall, Status
from ..records.report import FORMAT, HANG
from ..storage.documents import replace_file, to_json
from . import pace
from .alerts.webhook import Webhook
from .announcer import say
from .channel import Channel
from .faults import Faults
from .hang_exit import ends_the_job
from .options import Options
from .stalls import Stalls, stall_alone


class Reporter:
    def __init__(self, name: str, job: Job, options: Options, channel: Channel, faults: Faults) -> None:
        self._name, self._job, self._options = name, job, options
        self._channel, self._faults = channel, faults
        self._sender = Sender(job.rank)
        self._stalls = Stalls()
        self._told: tuple[Stall, ...] = ()
        self._silent_after_s = pace.silent_after_s(options.hang_timeout)
        self._said_missing = MissingRanks.name in options.ignore
        self._host = ""
        self._disk: Worker | None = None
        self._webhook: Webhook | None = None
        self._done = self.must_exit = False
        self._exit_at = math.inf  # For a hung job, this leaves rank 0 time to store and report the hang.

    @property
    def folder(self) -> Path | None:
        """Rank 0's run folder, or None until rank 0 has answered: an earlier name may be a killed run's."""
        sender = self._sender
        return self._options.output_dir / Path(sender.run).name if sender.run and sender.heard else None

    @property
    def is_calm(self) -> bool:
        return self._sender.is_calm

    def tick(self, own: Packet, now: float, age_s: float) -> None:
        self._host = own.facts.host if own.facts else self._host
        self._sender.add(own)
        self._channel.call(self._send_and_ask if age_s < pace.YOUNG_S else self._sender.send, wait_s=0)
        if age_s > pace.ABSENT_AFTER_S:
            self._check_rank_0_is_there()
        status, moved_at = own.status, now - own.status.idle_s
        self._stalls.end_if_moved(moved_at)
        if self._sender.job_is_ending:
            self._channel.may_close, self._exit_at = True, min(self._exit_at, now + pace.EXIT_WAIT_S)
        elif not self._stalls.ongoing:
            self._exit_at = math.inf
        is_stuck = status.is_stuck and not (status.may_be_done or self._sender.job_is_ending)
        if is_stuck and not self._stalls.ongoing and (why := self._why_alone(status)):
            self._stalls.begin(stall_alone(self._job.rank, status, *why), moved_at)
            if ends_the_job(self._stalls.records[-1], self._options):
                self._exit_at = now + pace.EXIT_WAIT_S
        self._tell_of_stalls()
        self.must_exit = now >= self._exit_at

    def end(self, own: Packet, began: float) -> None:
        sender, channel = self._sender, self._channel
        sender.add(own)
        # A rank 0 that does not run ScaleGuard exits without waiting, which closes the store.
        channel.may_close = not channel.retry.failures and (sender.run is None or own.status.failed)
        channel.last_chance()
        if not own.status.failed:
            self._stalls.end_if_moved(began)
            self._tell_of_stalls()

        def send_last(store: Store) -> None:
            self._done = self._done or sender.send(store, last=True)

        while not (self._done or channel.lost):
            patience_s = pace.END_WAIT_FOR_RANKS_S if sender.run else pace.END_WAIT_FOR_ABSENT_S
            if not (left_s := left_until(began + patience_s)) or (self._said_missing and not sender.run):
                break
            if not channel.call(send_last, left_s) or not self._done:
                time.sleep(pace.POLL_S)
        if not own.status.failed:
            self._check_rank_0_is_there()
        self.close(began + pace.END_WAIT_S, own.status.failed)

    def close(self, deadline: float, failed: bool) -> None:
        self._sender.leave()
        self._channel.close(deadline)
        if self._disk:
            self._disk.close(deadline)
        if self._webhook:
            self._webhook.close(deadline)

    def _send_and_ask(self, store: Store) -> None:
        self._sender.send(store)
        self._sender.ask_if_calm(store)

    def _check_rank_0_is_there(self) -> None:
        channel = self._channel
        cut_off = (channel.retry.failures and not channel.may_close) or channel.stuck_s > 1
        if not (self._said_missing or self._sender.run or cut_off):
            self._said_missing = True
            if finding := grade(MissingRanks.name, missing([0], self._job.world_size), {}):
                say(finding)

    def _why_alone(self, status: Status) -> tuple[str, bool] | None:
        """Why rank 0 cannot report a hang, and whether that makes it the culprit. None if it still can."""
        sender = self._sender
        if sender.rank_0_failed:
            return "rank 0 has stopped with an exception", True
        if sender.rank_0_ended:
            return "rank 0 has finished training: it had fewer batches", status.collective is not None
        if self._channel.lost or self._channel.stuck_s > self._silent_after_s:
            # torchrun's agent hosts the store; without it rank 0 does. Mere silence may be this host's link.
            hosted_by_rank_0 = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            return (
                "rank 0 or the job's store is dead, frozen or out of reach",
                self._channel.lost and hosted_by_rank_0,
            )
        if not sender.heard:
            return "nothing has been heard from rank 0", False
        if sender.untaken_s > self._silent_after_s:
            return "rank 0 has stopped answering: it is dead or frozen", True
        return None

    def _tell_of_stalls(self) -> None:
        """Log a stall that has just begun or ended, and write it to a file of this rank's own."""
        if self._stalls.records == self._told or HANG in self._options.ignore:
            return
        self._told = self._stalls.records
        findings = [explain(stall, {}) for stall in self._told]
        say(findings[-1])
        folder = self._options.output_dir / Path(self._sender.run or self._name).name
        rank = self._job.rank
        # One rank posts for all. The last is the likeliest to have outlived rank 0's machine.
        if self._options.webhook and rank == self._job.world_size - 1:
            self._webhook = self._webhook or Webhook(self._options, self._faults)
            self._webhook.tell_of_hang(findings[-1], str(folder), [])
        content = to_json({"format": FORMAT, "rank": rank, "host": self._host, "findings": findings})

        def job() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            replace_file(folder / f"hang-rank-{rank}.json", content)

        if self._disk is None:
            self._disk = Worker(
                "folder", lambda error: self._faults.warn(f"cannot write its hang file in {folder}", error)
            )
        if self._disk.backlog < 2:
            self._disk.submit(job)
