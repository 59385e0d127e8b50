"""What rank 0 does on each tick: collect, join, watch for a stall, and now and then publish."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from msgspec.structs import replace

from ..background import retry
from ..diagnose.rules.setup.memory_growth import may_be_growing
from ..exchange.collector import Collector
from ..exchange.stores import Store
from ..records.launch import DIED, HUNG, LEFT, LOST_PEER, Ending, by_likely_cause
from ..records.meta import RunMeta
from ..records.packet import Packet, Status
from . import pace
from .channel import Channel
from .collected import CollectedRun
from .endings import endings_of
from .faults import Faults
from .hang_exit import ends_the_job
from .history import History
from .options import Options
from .publisher import Publisher
from .roster import Roster
from .schedule import Schedule
from .sink_outlet import Outlet
from .stalls import Stalls

STORE_WAIT_S = 0.5
# While the store fails, the other ranks' steps are awaited for this long. Rank 0 then goes on without them.
OUTAGE_PATIENCE_S = 60.0


class Coordinator:
    def __init__(
        self,
        name: str,
        meta: RunMeta,
        options: Options,
        channel: Channel | None,
        sinks: Sequence[Outlet],
        faults: Faults,
        began: float = 0.0,
    ) -> None:
        self.publisher = Publisher(name, options, sinks, faults)
        self.must_exit = False  # The job hangs, and is to be ended for that.
        self._channel, self._world_size, self._options = channel, meta.world_size, options
        self._collected = CollectedRun(meta)
        self._history = History(name, options, faults)
        self._silent_after_s = pace.silent_after_s(options.hang_timeout)
        self._longest_tick_s = pace.longest_tick_s(options.hang_timeout)
        self._roster = Roster(meta.world_size, self._silent_after_s)
        self._stalls = Stalls()
        self._published_stalls = self._stalls.records
        self._collector = Collector(name, meta.world_size)
        self._inbox: deque[tuple[float, list[tuple[int, Packet]]]] = deque()
        self.witnessed: Callable[[], Sequence[Ending]] = tuple  # the endings that were seen on this machine
        self._schedule, self._began, self._next_reading = Schedule(), began, 0.0

    @property
    def folder(self) -> Path | None:
        return self.publisher.folder.path

    @property
    def is_calm(self) -> bool:
        """Whether the latest diagnosis found the run healthy, with no loss that needs a name."""
        return self._collector.is_calm

    @property
    def needs_readings(self) -> bool:
        """Whether the samplers, which run on each tick, may be seeing a leak."""
        return may_be_growing(self._collected.series.series())

    def tick(self, own: Packet, now: float, age_s: float) -> None:
        """Collect packets, check for stalls and publish if due. `age_s` counts from the first step's end."""
        self._add(0, own, now)
        self._collect(STORE_WAIT_S)
        roster, collected, channel = self._roster, self._collected, self._channel
        if now >= self._next_reading:
            collected.series.keep(now)
            self._next_reading = now + pace.reading_pause_s(self._world_size)
        cut_off = channel is not None and (channel.lost or channel.stuck_s > self._silent_after_s)
        if age_s > pace.ABSENT_AFTER_S and not cut_off and roster.collected_at > roster.excused_until:
            collected.amend(absent=tuple(roster.unheard()))
        endings = self._endings()
        self._watch_for_stall(own.status, now, store_answers=not cut_off, has_failed=bool(endings))
        self._count_stalls()
        self.publisher.folder.append(collected.blocks(self._gone()))
        urgent = self._stalls.records != self._published_stalls or endings != collected.meta.endings
        collected.amend(endings=endings)
        done = collected.analysis.done
        if urgent or self._schedule.is_due(now, collected.changed, done) or self.publisher.folder.wants_retry:
            began = time.thread_time()
            self._publish(now, None)
            cost_s, report = time.thread_time() - began, self.publisher.report
            confirming, healthy = self.publisher.announcer.is_confirming, bool(report and report.healthy)
            self._schedule.published(now, cost_s, age_s, done, confirming, healthy)
            self._collector.is_calm = healthy and not (report and any(f.cost for f in report.findings))

    def end(self, own: Packet, began: float) -> None:
        failed, deadline, collected = own.status.failed, began + pace.END_WAIT_S, self._collected
        self._add(0, own, began)
        if not failed:
            self._stalls.end_if_moved(began)
        try:
            if channel := self._channel:
                self._await_last_packets(channel, began, failed)
                if channel.lost:
                    lost = collected.join.lost
                    owed = {rank: collected.join.owed(rank) for rank in range(self._world_size)}
                    lost |= {rank: lost.get(rank, 0) + steps for rank, steps in owed.items() if steps}
                else:
                    channel.call(lambda store: self._collector.close(store, failed), wait_s=0)
                    if own.first_step + own.step_count:
                        collected.amend(absent=tuple(self._roster.unheard()))
            endings = self._endings([*self._unheard_culprit(began), *self._those_that_left()])
            collected.amend(state="failed" if endings else "finished", endings=endings)
            collected.series.keep(time.monotonic())
            self.publisher.folder.append(collected.blocks(range(self._world_size)))
            self._publish(time.monotonic(), deadline)
        finally:
            self.close(deadline, failed)

    def end_hung(self, began: float) -> float:
        """End a hung run on behalf of the stuck training thread. Returns when all ranks will know of it."""
        collected, deadline = self._collected, began + pace.END_WAIT_S
        if self._channel:
            self._channel.close(
                began + STORE_WAIT_S, lambda store: self._collector.close(store, True, hung=True)
            )
        ending = Ending(how=HUNG, ranks=(), step=self._roster.statuses[0].step)
        collected.amend(state="failed", endings=self._endings([ending]))
        self.publisher.folder.append(collected.blocks(range(self._world_size)))
        self._publish(began, deadline)
        self.publisher.folder.close(deadline)
        return began + (STORE_WAIT_S + self._longest_tick_s) * bool(self._channel)

    def close(self, deadline: float, failed: bool) -> None:
        self.publisher.folder.close(deadline)
        if self._channel:
            self._channel.close(deadline, lambda store: self._collector.close(store, failed))

    def _add(self, rank: int, packet: Packet, now: float) -> None:
        self._collected.add(rank, packet)
        self._roster.note(rank, packet.status, now)

    def _watch_for_stall(self, own: Status, now: float, store_answers: bool, has_failed: bool) -> None:
        roster, moved_at = self._roster, now - own.idle_s
        overdue = roster.overdue.difference(roster.silent()) if roster.overdue else ()
        # Rank 0 may still make progress while another rank is stuck, which does not end the stall.
        if not (overdue or has_failed):
            self._stalls.end_if_moved(moved_at)
        if not self._stalls.ongoing and (own.stack or overdue) and (stall := roster.stall(store_answers)):
            idle_s = own.idle_s if own.stack else max(roster.statuses[rank].idle_s for rank in overdue)
            self._stalls.begin(stall, now - idle_s)
            self.must_exit = ends_the_job(stall, self._options)

    def _count_stalls(self) -> None:
        self._collected.amend(
            progress=replace(self._collected.meta.progress, stalled_s=self._stalls.resumed_s)
        )

    def _endings(self, inferred: Sequence[Ending] = ()) -> tuple[Ending, ...]:
        return by_likely_cause(
            [*self._collected.meta.endings, *self.witnessed(), *inferred, *endings_of(self._roster.statuses)]
        )

    def _lacks_a_cause(self) -> bool:
        """Whether connections were lost, though no rank is known to have left."""
        hows = {ending.how for ending in self._endings()}
        left = any(one.finished and not one.failed for one in self._roster.statuses.values())
        return hows == {LOST_PEER} and not (left or self._roster.unheard())

    def _unheard_culprit(self, began: float) -> list[Ending]:
        """Infers that a rank has died, where connections were lost and some ranks no longer report.

        Ranks that the launcher has ended stop reporting too, so a rank is named only if it is the only one.
        """
        if not self._lacks_a_cause() or self._channel is None or self._channel.retry.failures:
            return []
        silent = self._roster.not_heard_since(began + pace.END_WAIT_FOR_CAUSE_S)
        if not silent or self._roster.collected_at < began + self._longest_tick_s + pace.END_WAIT_FOR_CAUSE_S:
            return []
        ranks = tuple(silent) if len(silent) == 1 else ()
        return [Ending(how=DIED, ranks=ranks, step=self._roster.statuses[0].step)]

    def _those_that_left(self) -> list[Ending]:
        if {ending.how for ending in self._endings()} != {LOST_PEER}:
            return []
        statuses = self._roster.statuses.items()
        return [
            Ending(how=LEFT, ranks=(rank,), step=one.step)
            for rank, one in statuses
            if one.finished and not one.failed
        ]

    def _gone(self) -> Collection[int]:
        """The ranks whose steps are no longer waited for."""
        if self._channel and self._channel.retry.failing_s > OUTAGE_PATIENCE_S:
            return range(1, self._world_size)
        return {*self._collected.meta.absent, *self._roster.finished(), *self._roster.silent()}

    def _collect(self, wait_s: float) -> None:
        def job(store: Store) -> None:
            self._inbox.append((time.monotonic(), self._collector.collect(store)))

        if channel := self._channel:
            channel.call(job, wait_s)
            if channel.recovered_at:
                self._roster.excused_until = (
                    channel.recovered_at + retry.LONGEST_PAUSE_S + self._silent_after_s
                )
        while self._inbox:
            self._roster.collected_at, packets = self._inbox.popleft()
            for rank, packet in packets:
                self._add(rank, packet, self._roster.collected_at)

    def _await_last_packets(self, channel: Channel, began: float, failed: bool) -> None:
        """Wait for the ranks' last packets.

        After an exception the others may never finish, so it is enough that their steps have arrived.
        """
        roster = self._roster
        channel.last_chance()
        while not channel.lost and (waited_s := time.monotonic() - began) < pace.END_WAIT_FOR_RANKS_S:
            self._collect(pace.END_WAIT_FOR_RANKS_S - waited_s)
            silent = set(roster.silent())
            # If rank 0 has lost a peer, it waits a moment for that peer to report its own ending.
            gives_up = failed and (
                roster.statuses[0].ending != LOST_PEER or waited_s > pace.END_WAIT_FOR_CAUSE_S
            )
            awaited = any(
                not (status.finished or rank in silent or (gives_up and not self._collected.join.owed(rank)))
                for rank, status in roster.statuses.items()
            )
            may_come = not self._collected.meta.absent and waited_s < pace.END_WAIT_FOR_ABSENT_S
            # A rank that is alive sends a packet within one tick.
            awaited |= self._lacks_a_cause() and bool(
                roster.not_heard_since(began + pace.END_WAIT_FOR_CAUSE_S)
            )
            if not awaited and not (may_come and roster.unheard()):
                return
            time.sleep(pace.POLL_S)

    def _publish(self, now: float, deadline: float | None) -> None:
        collected, final = self._collected, deadline is not None
        collected.amend(elapsed_s=round(time.monotonic() - self._began, 3))
        self._count_stalls()
        self._published_stalls = self._stalls.records
        collected.amend(stalls=self._stalls.as_of(now), lost_steps=dict(collected.join.lost))
        if collected.analysis.warmed_up:
            collected.amend(baseline=self._history.baseline(collected.described(), wait_s=0.5 * final))
        self.publisher.publish(collected.run(final), now, deadline)
