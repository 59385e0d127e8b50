"""Makes a rank's packets from what its meter has noted. Only the constructor runs on the training thread."""

import threading
import time

from msgspec.structs import replace

from ...records.facts import Counters, Machine, RankFacts
from ...records.packet import Fingerprints, Packet
from ...records.steps import Column
from ..facts.collector import Warn
from ..facts.machine import describe_machine, verbs_loaded
from ..hangs.watcher import Watcher
from ..samplers import Sampled
from ..samplers.sampling import Sampling, all_samplers
from ..samplers.workers import shared_cores
from .meter import Meter
from .rows import RowBuilder


class Packets:
    def __init__(self, meter: Meter, warmup_steps: int, hang_timeout_s: float, warn: Warn) -> None:
        self._meter, self._warmup_steps, self._warn = meter, warmup_steps, warn
        given = list(map(Column, meter.columns.names))
        has_peers = meter.rank.job.world_size > 1
        self._rows = RowBuilder(
            meter.recorder, meter.pauses.seen, given, meter.saves.widen, has_peers, meter.columns.of_the_batch
        )
        self.columns = self._rows.columns
        self._watcher = Watcher(threading.get_ident(), hang_timeout_s, time.monotonic())
        self._machine: Machine | None = None
        self._facts: RankFacts | None = None
        self._fingerprints = Fingerprints()
        self._samplers = all_samplers()
        self._sampling: Sampling | None = None
        self._counters = Counters()

    def next(self, now: float, last: bool = False) -> Packet:
        first_step, looks = self._rows.steps, self._meter.weights.checksums.unsent
        steps, calls, labels = self._rows.take()
        if step_loop := self._meter.step_loop:
            step_loop.read_sources()
        status, skips = self._watcher.in_training(self._meter.recorder, now, step_loop), self._meter.skips
        return Packet(
            first_step=first_step,
            columns=self.columns,
            steps=steps,
            calls=calls,
            labels=labels,
            facts=self._new_facts(),
            readings=self._readings(now, last),
            counters=self._new_counters(),
            fingerprints=self._new_fingerprints(),
            looks=tuple(looks.popleft() for _ in range(len(looks))),
            status=replace(status, skipped=skips.count, last_skipped=skips.latest) if skips.count else status,
        )

    def _new_fingerprints(self) -> Fingerprints | None:
        meter, before = self._meter, self._fingerprints
        validation = tuple(one.checksums for one in meter.loaders.validation)
        self._fingerprints = prints = replace(
            meter.checksums.prints.result,
            validation=validation,
            source=meter.loaders.source,
            listing=meter.loaders.listing,
            draws=meter.draws.checksums if meter.draws else (),
        )
        is_telling = (
            prints.batches
            or validation
            or prints.draws
            or ((prints.source or prints.listing) and meter.recorder.steps)
        )
        return prints if prints != before and is_telling else None

    def _new_facts(self) -> RankFacts | None:
        meter, facts = self._meter, self._meter.facts.latest
        if facts is self._facts:
            return None
        self._facts = facts
        if self._machine is None:
            self._machine = Machine()
            try:
                self._machine = describe_machine(meter.native_thread, meter.threads)
            except Exception as error:
                self._warn("could not describe the machine", error)
        return replace(facts, machine=self._machine)

    def _readings(self, now: float, last: bool) -> dict[str, float] | None:
        meter = self._meter
        if self._sampling:
            self._sampling.read(now, everything=last)
        elif meter.recorder.steps > self._warmup_steps and not last:
            allocator = meter.allocator
            rank = Sampled(
                meter.native_thread,
                meter.facts.latest.device,
                lambda: allocator.latest if allocator else None,
            )
            self._sampling = Sampling(self._samplers, rank, now, self._warn)
        done = self._rows.steps if last else meter.recorder.steps - 1
        return self._sampling.latest(now, done) if self._sampling else None

    def _new_counters(self) -> Counters | None:
        """What the instruments know beside the samplers' numbers, if that has changed."""
        meter, before = self._meter, self._counters
        cores, verbs = shared_cores(), before.verbs_loaded
        if verbs is None and self._sampling and self._machine and self._machine.rdma_devices:
            verbs = verbs_loaded()
        counted = {name: value for one in meter.rank.instruments for name, value in one.counters().items()}
        self._counters = counters = Counters(
            worker_cores=before.worker_cores if cores is None else cores,
            verbs_loaded=verbs,
            **counted,
            **(self._sampling.counters() if self._sampling else {}),
        )
        return None if counters == before else counters
