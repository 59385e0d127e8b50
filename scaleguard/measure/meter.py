"""One rank's measuring, as a trainer's adapter drives it. Everything here runs on the training thread."""

import gc
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from msgspec.structs import replace

from ..records.facts import Device, Loader, Model, RankFacts
from ..records.steps import Flag
from . import environment
from .batches import measure_batch
from .buckets import BucketTimes
from .clocks import Clock, CudaClock, HostClock
from .collectives import Collectives
from .fingerprints import Fingerprinter
from .gradients import Gradients
from .groups import Groups
from .horovod import Horovod
from .job import Job
from .loader import Prefetching, describe_loader
from .model import UNTIMED, default_buckets, describe_device, describe_model, main_device
from .patches import Patches, hide_from_compiler
from .recorder import Recorder
from .training import Training

T = TypeVar("T")
Warn = Callable[[str, Exception | None], None]
BatchSize = int | Callable[[Any], int] | None


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What an adapter knows about its trainer's run."""

    trainer: str
    models: Sequence[torch.nn.Module]
    loader: Any = None
    iterator: Callable[[], Any] | None = None  # gives the loader's current one
    optimizers: Sequence[Any] = ()
    device: torch.device | None = None
    world_size: int | None = None  # as the trainer was configured
    step_budget: int | None = None
    backward_ends_forward: bool = False  # the trainer has no event for the end of forward


class Meter:
    def __init__(
        self, job: Job, setting: Setting, batch_size: BatchSize, warn: Warn, wake: Callable[[], None]
    ) -> None:
        self._job, self.setting, self._batch_size, self.warn = job, setting, batch_size, warn
        self._device = setting.device or main_device(setting.models)
        self.patches = Patches()
        self.native_thread, self.threads = threading.get_native_id(), torch.get_num_threads()
        self.recorder = Recorder(
            _clock_for(self._device), lambda error: warn("stopped measuring", error), wake
        )
        self.fingerprints = Fingerprinter(job.world_size)
        self.groups: Groups | None = None
        self.gradients: Gradients | None = None
        self._collectives: Collectives | None = None
        self._horovod: Horovod | None = None
        self._fingerprinted = -1
        self.default_buckets: tuple[int, ...] = ()
        host, node = environment.host_and_node(os.environ)
        self.facts = RankFacts(
            host=host,
            node=node,
            trainer=setting.trainer,
            backend=job.backend,
            clock=self.recorder.clock.name,
            trainer_world_size=setting.world_size,
            step_budget=setting.step_budget,
            debug_level=dist.get_debug_level().name if dist.is_available() else "OFF",
            versions=environment.versions(),
            environment=environment.tuning_variables(os.environ),
            launcher=environment.launcher_variables(os.environ),
            device=self._attempt("describe the device", lambda: describe_device(self._device), Device()),
            loader=self._attempt("describe the loader", lambda: describe_loader(setting.loader), Loader()),
        )
        self.prefetching = Prefetching(setting.iterator) if self.facts.loader.workers else None
        self._describe_model()
        self._attempt("read the data set", lambda: self.fingerprints.add_loader(setting.loader), None)

    def start(self) -> None:
        recorder, patches = self.recorder, self.patches
        packages = "scaleguard.measure", "scaleguard.integrations", "scaleguard.live"
        self._attempt("hide from torch.compile", lambda: hide_from_compiler(*packages), None)
        if self._job.world_size > 1:
            self._watch_communication()
        self.training = Training(recorder, self._collectives, self.gradients, self._watch_optimizer)
        self.training.backward_ends_forward = self.setting.backward_ends_forward
        if self._job.world_size == 1:
            self.training.bucket_times = BucketTimes(_clock_for(self._device))
        self.training.install(patches)
        for optimizer in self.setting.optimizers:
            self.training.time_optimizer(patches, optimizer)
            self._watch_optimizer(optimizer)
        collecting = recorder.collecting
        gc.callbacks.append(collecting)
        patches.on_undo(lambda: gc.callbacks.remove(collecting))

    def stop(self, failed: bool) -> None:
        try:
            if self.recorder.thread is not None:
                self._attempt("close the last step", self._step_ends, None)
            self.recorder.stop(keep_open_step=not failed)
        finally:
            self.patches.undo()

    def cannot_measure(self, phase: str, why: str) -> None:
        self.facts = replace(self.facts, unmeasured=self.facts.unmeasured | {phase: why})

    def batch_fetched(self, batch: Any) -> None:
        """Called with the batch while it is still on the CPU, where the trainer moves it before the step."""
        recorder, prints = self.recorder, self.fingerprints
        if prints.wanted and self._fingerprinted != recorder.steps:
            self._fingerprinted = recorder.steps
            try:
                # A second epoch repeats the first one's samples, as it should.
                prints.wanted = recorder.epochs <= 1
                if prints.wanted:
                    prints.add_batch(batch, measure_batch(batch)[0])
            except Exception:  # a batch of a kind that cannot be read tells nothing, and that is no fault
                prints.wanted = False

    def batch_begins(self, batch: Any) -> None:
        recorder = self.recorder
        if recorder.thread is None:
            return
        try:
            if self.groups or recorder.steps == 1:
                self._step_ends()
            if self.fingerprints.wanted:
                self.batch_fetched(batch)
            if self.prefetching:
                self.prefetching.look()
            samples, elements = measure_batch(batch)
            recorder.batch_begins(samples if self._batch_size is None else self._given_size(batch), elements)
        except Exception as error:
            recorder.fail(error)

    def _step_ends(self) -> None:
        recorder = self.recorder
        if self.groups and self.groups.any_unseen() and recorder.steps:
            recorder.flags |= Flag.UNOBSERVED
        # Lazy modules have their parameters now, and DDP wrappers have shown themselves.
        if recorder.steps == 1:
            self._describe_model()

    def _given_size(self, batch: Any) -> int:
        try:
            return (
                max(int(self._batch_size(batch)), 0) if callable(self._batch_size) else self._batch_size or 0
            )
        except Exception as error:
            self._batch_size = None
            self.warn("stopped calling the batch_size function", error)
            return measure_batch(batch)[0]

    def _describe_model(self) -> None:
        models = list(self.setting.models)
        models[:0] = [m for m in (self.gradients.wrappers() if self.gradients else ()) if m not in models]
        model = self._attempt("describe the model", lambda: describe_model(models, self._device), Model())
        if self._job.world_size == 1:
            self.default_buckets = self._attempt("describe the model", lambda: default_buckets(models), ())
        if self._job.library:
            model = replace(model, parallelism="horovod")
        self.facts = replace(self.facts, model=model)

    def _watch_communication(self) -> None:
        if self._job.library:
            self._horovod = Horovod(self.recorder, self.patches, self._job.library)
            return
        why = UNTIMED.get(self.facts.model.parallelism)
        if why is None:
            groups, patches = Groups(), Patches()
            self.patches.on_undo(patches.undo)
            collectives = Collectives(self.recorder, groups)
            gradients = Gradients(self.recorder, groups, collectives)
            missing = collectives.install(patches) or gradients.install(patches)
            if not missing:
                self.groups, self._collectives, self.gradients = groups, collectives, gradients
                return
            patches.undo()
            why = f"torch {torch.__version__} has no {missing}"
            self.warn(f"cannot measure comm and wait: {why}", None)
        self.cannot_measure("comm", why)

    def _watch_optimizer(self, optimizer: Any) -> None:
        if horovod := self._horovod:
            self._attempt("time the optimizer's synchronize", lambda: horovod.watch(optimizer), None)

    def _attempt(self, what: str, action: Callable[[], T], otherwise: T) -> T:
        try:
            return action()
        except Exception as error:
            self.warn(f"could not {what}", error)
            return otherwise


def _clock_for(device: torch.device) -> Clock:
    return CudaClock(torch.cuda, device.index) if device.type == "cuda" else HostClock()
