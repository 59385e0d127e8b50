"""One rank's measuring, from the start of a run to its end: a recorder, the facts, and the instruments."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from ...records.lineage import Lineage
from ..batches.inputs import ModelInputs
from ..batches.sample_count import BatchSize, SampleCounter
from ..checks.draws import Draws
from ..checks.fingerprints import BatchChecksums
from ..checks.loader_watch import LoaderWatch
from ..checks.prefetching import Prefetching
from ..collectives.calls import Collectives
from ..collectives.ddp import Ddp
from ..collectives.horovod import Horovod
from ..collectives.schedule import Schedule
from ..facts.collector import Facts, Warn
from ..facts.job import Job
from ..facts.model import main_device
from ..flops.count import FlopCount
from ..gpu.allocator import Allocator
from ..gpu.captures import Captures
from ..gpu.clock import device_clock
from ..hangs.skips import SkippedBatches
from ..hangs.step_loop import StepLoop
from ..loop import Setting
from ..step.buckets import BucketTimes
from ..step.collector_pauses import PauseTimer
from ..step.distributed_saves import DistributedSaves
from ..step.forward import ModelCalls
from ..step.own_steps import OwnSteps
from ..step.saves import Saves
from ..step.step_columns import StepColumns
from ..step.training import Training
from ..weights.looks import WeightLooks
from ..weights.resumption import Resumption
from .compiler import hide_from_compiler
from .instrument import Instrument, Rank
from .patches import Patches
from .recorder import Recorder


class Meter:
    """Holds a rank's instruments, on the training thread. Those whose results others read are attributes."""

    def __init__(
        self,
        job: Job,
        setting: Setting,
        batch_size: BatchSize,
        warmup_steps: int,
        warn: Warn,
        wake: Callable[[], None],
        lineage: Lineage | None = None,
    ) -> None:
        """`lineage` describes how rank 0's process was started. It is None on the other ranks."""
        device = setting.device or main_device(setting.models)
        clock = device_clock(device)
        self.native_thread, self.threads = threading.get_native_id(), torch.get_num_threads()
        self.recorder = recorder = Recorder(self._failed, wake, clock, setting.give_way is not None)
        self.facts = Facts(job, setting, device, "cuda" if clock else "host", warn)
        self.rank = rank = Rank(job, recorder, self.facts, warn)
        self.patches = Patches(recorder.is_measuring, self.facts.missing)  # the adapter's and the session's

        self.samples = SampleCounter(setting, batch_size, warn)
        self.resumption = (
            Resumption(rank, setting, lineage, device, device_clock(device), wake) if lineage else None
        )
        moved = self.resumption.moved if self.resumption else lambda: 0
        self.columns, self.pauses = StepColumns(rank, setting.trainer_step, moved), PauseTimer(rank)
        self.checksums, self.loaders = BatchChecksums(rank, setting.loader), LoaderWatch(rank, setting)
        self.model_calls = ModelCalls(rank, setting.no_forward_events) if setting.no_forward_events else None
        self.saves, self.skips = Saves(rank), SkippedBatches(rank)
        self.draws = Draws(rank, clock) if job.world_size > 1 else None
        self.allocator = Allocator(rank, clock) if clock else None
        self.own_steps = OwnSteps(rank)
        self.step_loop = StepLoop(rank) if recorder.open_ended else None
        chosen: list[Instrument | None] = [
            *(self.own_steps, ModelInputs(rank, self.samples), FlopCount(rank)),
            *(self.columns, self.checksums, self.loaders, self.model_calls, self.allocator, self.pauses),
            Training(rank, setting.optimizers, ends_forward=self.model_calls is not None),
            *(self.draws, self.saves, DistributedSaves(rank, self.saves), self.skips, self.step_loop),
            Prefetching(rank, setting.iterator) if self.facts.latest.loader.workers else None,
            Captures(rank, clock) if clock else None,
        ]
        ddp, collectives = None, None
        if job.world_size == 1:
            chosen.append(BucketTimes(rank, device_clock(device)))
        elif job.library:
            chosen.append(Horovod(rank, job.library, setting.optimizers))
        elif device.type == "xla":
            self.facts.cannot_measure("XLA compiles its collectives into the step", "comm")
        else:
            ddp = Ddp(rank, collectives := Collectives(rank))
            chosen += (collectives, collectives.roles, Schedule(rank, collectives, warmup_steps), ddp)
        self.weights = WeightLooks(rank, device, device_clock(device), ddp, collectives)
        rank.instruments += filter(None, [*chosen, self.weights, self.resumption])

    def start(self) -> None:
        self.facts.attempt("hide from torch.compile", lambda: hide_from_compiler("scaleguard."), None)
        self.patches.on_undo(self.samples.close)
        for instrument in self.rank.instruments:
            self.patches.on_undo(instrument.close)
            instrument.install()

    def step_begins(self, batch: Any) -> None:
        recorder, rank = self.recorder, self.rank
        if recorder.thread is None:
            return
        self._step_ends()
        rank.tell("batch_comes", batch)
        try:
            recorder.batch_begins(*self.samples.count(batch))
            if self.samples.facts is not self.facts.latest.batching:
                self.facts.update(batching=self.samples.facts)
        except Exception as error:
            recorder.fail(error)
        rank.tell("step_begins", batch)

    def stop(self, failed: bool) -> None:
        """Remove every wrapper, and let go of the user's objects."""
        try:
            try:
                if self.recorder.thread is not None:
                    self._step_ends()
            finally:
                self.recorder.stop(keep_open_step=not failed)
        finally:
            self.patches.undo()

    def _step_ends(self) -> None:
        if self.recorder.steps == 1:  # Lazy modules have their parameters now.
            self.facts.describe_models()
        if self.recorder.steps:
            self.facts.note_applied()
            self.rank.tell("step_ends")

    def _failed(self, error: Exception) -> None:
        self.facts.update(stopped_at_step=self.recorder.steps)
        self.rank.warn("stopped measuring", error)
