"""What rank 0 does on each tick: collect, join, watch for a hang, and now and then publish."""

import time
from collections import deque
from collections.abc import Sequence

from ..exchange.collector import Collector
from ..exchange.stores import Store
from ..present.update import Sink
from ..records.meta import RunMeta
from ..records.packet import Packet
from ..records.report import Finding
from . import pace
from .announcer import Hangs
from .channel import Channel
from .faults import Faults
from .ledger import Ledger
from .options import Options
from .publisher import Publisher
from .roster import Roster

# Diagnosing takes the GIL from the training thread, so the pause after it is this many times as long...
PAUSE_FACTOR = 2000
# ...but no longer than this, or than a share of a young run's age, unless even this factor would be missed.
MAX_PAUSE_S, AGE_PER_PAUSE, MIN_PAUSE_FACTOR = 5.0, 5, 20
LARGE_JOB, LARGE_JOB_PAUSE_S = 256, 10.0
STORE_WAIT_S = 0.5


class Lead:
    def __init__(
        self,
        name: str,
        meta: RunMeta,
        options: Options,
        channel: Channel | None,
        sinks: Sequence[Sink],
        faults: Faults,
    ) -> None:
        self.publisher = Publisher(name, options, sinks, faults)
        self._name, self._channel = name, channel
        self._ledger = Ledger(meta)
        self._silent_after_s = pace.silent_after_s(options.hang_timeout)
        self._roster = Roster(meta.world_size, self._silent_after_s)
        self._hangs = Hangs("hang" in options.ignore)
        self._collector: Collector | None = None
        self._inbox: deque[tuple[float, list[tuple[int, Packet]]]] = deque()
        self._said: list[Finding] = []
        self._due = 0.0

    def tick(self, own: Packet, now: float, age_s: float) -> None:
        """`age_s` counts from the end of the first step."""
        self._add(0, own, now)
        self._collect(STORE_WAIT_S)
        roster, ledger = self._roster, self._ledger
        cut_off = self._channel is not None and (
            self._channel.lost or self._channel.stuck_s > self._silent_after_s
        )
        if age_s > pace.ABSENT_AFTER_S and not cut_off:
            ledger.amend(absent=tuple(roster.unheard()))
        lost = self._channel is not None and self._channel.lost
        gone = (
            range(1, ledger.meta.world_size)
            if lost
            else {*ledger.meta.absent, *roster.finished(), *roster.silent()}
        )
        self.publisher.folder.append(ledger.blocks(gone))
        moved_at = now - own.status.idle_s
        self._said += self._hangs.end_if_moved(moved_at)
        if not self._hangs.ongoing and own.status.stack:
            hosts = {rank: facts.host for rank, facts in ledger.facts.items()}
            if hang := roster.hang(hosts, store_answers=not cut_off):
                self._said += self._hangs.begin(hang, moved_at)
        ledger.amend(recorded=tuple(self._hangs.findings), baseline=self.publisher.baseline)
        if self._said or (ledger.changed and now >= self._due):
            began = time.thread_time()
            self._publish(now, None)
            self._due = now + self._pause_s(time.thread_time() - began, age_s)

    def end(self, own: Packet, began: float) -> None:
        failed, deadline = own.status.failed, began + pace.END_WAIT_S
        self._add(0, own, began)
        if not failed:
            self._said += self._hangs.end_if_moved(began)
        try:
            if self._channel:
                self._await_last_packets(self._channel, began, failed)
                self._channel.call(lambda _: self._close_collector(failed), wait_s=0)
            self._ledger.amend(state="failed" if failed else "finished", recorded=tuple(self._hangs.findings))
            if self._channel and not self._channel.lost and own.first_step + len(own.steps):
                self._ledger.amend(absent=tuple(self._roster.unheard()))
            self.publisher.folder.append(self._ledger.blocks(range(self._ledger.meta.world_size)))
            self._publish(time.monotonic(), deadline)
        finally:
            self.close(deadline, failed)

    def close(self, deadline: float, failed: bool) -> None:
        self.publisher.close(deadline)
        if self._channel:
            self._channel.close(deadline, lambda _: self._close_collector(failed))

    def _add(self, rank: int, packet: Packet, now: float) -> None:
        self._ledger.add(rank, packet)
        self._roster.note(rank, packet.status, now)

    def _collect(self, wait_s: float) -> None:
        def job(store: Store) -> None:
            if self._collector is None:
                self._collector = Collector(store, self._name, self._ledger.meta.world_size)
            self._inbox.append((time.monotonic(), self._collector.collect()))

        if self._channel:
            self._channel.call(job, wait_s)
        while self._inbox:
            self._roster.collected_at, packets = self._inbox.popleft()
            for rank, packet in packets:
                self._add(rank, packet, self._roster.collected_at)

    def _close_collector(self, failed: bool) -> None:
        collector, self._collector = self._collector, None
        if collector:
            collector.close(failed)

    def _await_last_packets(self, channel: Channel, began: float, failed: bool) -> None:
        """After an exception the others may never finish, so it is enough that their steps have come."""
        roster = self._roster
        while not channel.lost and (waited_s := time.monotonic() - began) < pace.END_WAIT_FOR_RANKS_S:
            self._collect(pace.END_WAIT_FOR_RANKS_S - waited_s)
            silent = set(roster.silent())
            awaited = any(
                not (status.finished or rank in silent or (failed and not self._ledger.behind(rank)))
                for rank, status in roster.statuses.items()
            )
            may_come = not self._ledger.meta.absent and waited_s < pace.END_WAIT_FOR_ABSENT_S
            if not awaited and not (may_come and roster.unheard()):
                return
            time.sleep(pace.POLL_S)

    def _publish(self, now: float, deadline: float | None) -> None:
        final = deadline is not None
        run = self._ledger.run(final)
        if run.warmed_up:
            self.publisher.look_back(run.meta, wait_s=0.5 if final else 0)
            if self.publisher.baseline is not run.meta.baseline:
                self._ledger.amend(baseline=self.publisher.baseline)
                run = self._ledger.run(final)
        said, self._said = self._said, []
        self.publisher.publish(run, said, now, deadline)

    def _pause_s(self, cost_s: float, age_s: float) -> float:
        longest_s = LARGE_JOB_PAUSE_S if self._ledger.meta.world_size >= LARGE_JOB else MAX_PAUSE_S
        return max(min(cost_s * PAUSE_FACTOR, longest_s, age_s / AGE_PER_PAUSE), cost_s * MIN_PAUSE_FACTOR)
