"""Makes a rank's packets from what its meter has noted. Everything here runs off the training thread."""

import time

import torch
from msgspec.structs import replace

from ..records.facts import Counters, Machine, RankFacts
from ..records.packet import Fingerprints, Packet
from .counters import CounterReader
from .fold import Fold
from .gpu import GpuSampler
from .machine import describe_machine
from .meter import Meter, Warn
from .progress import Progress

# Counters are means over the whole run, so a long run need not read them on every tick.
MAX_COUNTER_INTERVAL_S = 5.0


class Packets:
    def __init__(self, meter: Meter, warmup_steps: int, hang_timeout_s: float, warn: Warn) -> None:
        self._meter, self._warmup_steps, self._warn = meter, warmup_steps, warn
        self._fold = Fold(meter.recorder.names)
        started = meter.groups.world.started if meter.groups else lambda: None
        self._progress = Progress(meter.recorder, hang_timeout_s, started, time.monotonic())
        self._machine: Machine | None = None
        self._facts: RankFacts | None = None
        self._fingerprints = Fingerprints()
        self._reader: CounterReader | None = None
        self._counters = Counters()
        self._counters_due = 0.0

    def next(self, now: float, last: bool = False) -> Packet:
        meter, fold = self._meter, self._fold
        first_step, pieces = fold.steps, meter.recorder.pieces
        for _ in range(len(pieces)):
            fold.add(pieces.popleft())
        steps, points = fold.take()
        labels, fold.new_labels = fold.new_labels, {}
        prints, before = meter.fingerprints.result, self._fingerprints
        self._fingerprints = prints
        return Packet(
            first_step=first_step,
            steps=steps,
            points=points,
            labels=labels,
            facts=self._new_facts(),
            counters=self._new_counters(now, last),
            fingerprints=prints if prints is not before and prints.batches else None,
            status=self._progress.status(now),
        )

    def _new_facts(self) -> RankFacts | None:
        meter, facts = self._meter, self._meter.facts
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

    def _new_counters(self, now: float, last: bool) -> Counters | None:
        meter = self._meter
        if now < self._counters_due and not last:
            return None
        try:
            if self._reader:
                self._counters = self._reader.read()
            elif meter.recorder.steps > self._warmup_steps and not last:
                self._reader = CounterReader(meter.native_thread, self._gpu())
        except Exception as error:
            self._warn("could not read the machine's counters", error)
        self._counters_due = now + min(self._counters.seconds / 4, MAX_COUNTER_INTERVAL_S)
        counters = replace(
            self._counters,
            anomaly_detection=meter.training.anomaly_detection,
            bucket_bytes=meter.default_buckets,
            workers_ahead=meter.prefetching.ahead_share if meter.prefetching else None,
        )
        sizes, ready = meter.training.bucket_times.buckets if meter.training.bucket_times else ((), ())
        # A backward that reached only part of the model, as under reentrant checkpointing, tells too little.
        if sizes and sum(sizes) == sum(meter.default_buckets):
            counters = replace(counters, bucket_bytes=sizes, bucket_ready=ready)
        if ddp := meter.gradients:
            counters = replace(
                counters,
                unused_parameters=ddp.unused_parameters,
                bucket_bytes=ddp.bucket_bytes,
                overlap_ms=ddp.overlap_ms,
            )
        return counters

    def _gpu(self) -> GpuSampler | None:
        device = self._meter.facts.device
        if device.kind != "cuda":
            return None
        import pynvml

        def retries() -> int:
            return int(torch.cuda.memory_stats_as_nested_dict(device.index).get("num_alloc_retries", 0))

        return GpuSampler(pynvml, device.uuid, retries)
