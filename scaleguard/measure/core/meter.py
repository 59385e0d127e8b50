"""One rank's measuring, from the start of a run to its end: a recorder, the facts, and the instruments."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from ...records.lineage import Lineage
from ...records.phases import BEFORE_FORWARD
from ...records.steps import Flag
from ..batches.inputs import ModelInputs
from ..batches.sample_count import BatchSize, SampleCounter
from ..checks.draws import Draws
from ..checks.fingerprints import BatchChecksums
from ..checks.loader_watch import LoaderWatch
from ..checks.prefetching import Prefetching
from ..collectives.calls import Collectives
from ..collectives.ddp import Ddp
from ..collectives.horovod import Horovod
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
from .schedule import Schedule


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
            Training(rank, setting.optimizers, self.model_calls),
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
            chosen += (collectives, collectives.roles, ddp)
        self.schedule, self._counted_step = Schedule(rank, collectives, warmup_steps), 0
        self.weights = WeightLooks(rank, device, device_clock(device), ddp, collectives)
        rank.instruments += filter(None, [*chosen, self.schedule, self.weights, self.resumption])
        self._may_be_quiet = not any(one.needs_every_step for one in rank.instruments)

    def start(self) -> None:
        self.facts.attempt("hide from torch.compile", lambda: hide_from_compiler("scaleguard."), None)
        self.patches.on_undo(self.samples.close)
        for instrument in self.rank.instruments:
            self.patches.on_undo(instrument.close)
            instrument.install()

    def step_begins(self, batch: Any) -> int:
        """Returns the phase that a step function without events of its own begins with."""
        recorder, rank, schedule = self.recorder, self.rank, self.schedule
        if recorder.thread is None:
            return BEFORE_FORWARD
        try:
            schedule.fetch_begins()
            flags = schedule.next_flags
            if not (rank.is_quiet and flags and not schedule.has_accounted):
                flags = self._between_steps(flags)
            if rank.is_brief:
                recorder.batch_begins(0, 0, flags)
            else:
                recorder.batch_begins(*self._read(batch), flags)
        except Exception as error:
            recorder.fail(error)
        if not rank.is_quiet:
            rank.tell("step_begins", batch)
        return self.model_calls.first_phase() if self.model_calls else BEFORE_FORWARD

    def _between_steps(self, flags: int) -> int:
        """Ends the open step with its instruments, and returns the flags that hold for the next."""
        rank, was_brief = self.rank, self.rank.is_brief
        self._step_ends()
        if self.recorder.steps < rank.attended_step:
            flags &= ~Flag.BRIEF
        rank.is_brief = flags & Flag.BRIEF != 0
        rank.is_quiet = rank.is_brief and self._may_be_quiet
        if was_brief and (self.schedule.has_accounted or not rank.is_brief):
            self.columns.step_ends()
        return flags

    def _read(self, batch: Any) -> tuple[int, int]:
        """The samples and the elements in the batch."""
        self.rank.tell("batch_comes", batch)
        self.samples.skip(self.recorder.steps - self._counted_step)
        self._counted_step, counts = self.recorder.steps + 1, self.samples.count(batch)
        if self.samples.facts is not self.facts.latest.batching:
            self.facts.update(batching=self.samples.facts)
        return counts

    def stop(self, failed: bool) -> None:
        """Remove every wrapper, and let go of the user's objects."""
        try:
            try:
                if self.recorder.thread is not None:
                    self.rank.attend()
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
