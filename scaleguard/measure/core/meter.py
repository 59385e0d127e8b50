"""One rank's measuring, from the start of a run to its end. Everything here runs on the training thread."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from msgspec.structs import replace

from ...jobs_errors import reraise_if_the_jobs
from ...plugins import subclasses_in
from ...records.facts import Device, Loader, Model, RankFacts
from ...records.steps import Flag
from .. import columns
from ..batches.contents import measure_batch
from ..batches.sample_count import BatchSize, SampleCounter
from ..checks.fingerprints import Fingerprinter
from ..checks.loader_watch import LoaderWatch
from ..checks.unreduced import UnreducedParameters
from ..collectives.calls import Collectives
from ..collectives.gradients import Gradients
from ..collectives.groups import Groups
from ..collectives.horovod import Horovod
from ..facts import environment
from ..facts.job import Job
from ..facts.loader import Prefetching, describe_loader
from ..facts.model import UNTIMED, default_buckets, describe_device, describe_model, main_device
from ..gpu.allocator import Allocator
from ..gpu.clock import device_clock
from ..loop import Setting
from ..step.buckets import BucketTimes
from ..step.collector_pauses import CollectorPauses
from ..step.forward import ModelCalls
from ..step.training import Training
from .patches import Patches, hide_from_compiler
from .recorder import Recorder

T = TypeVar("T")
Warn = Callable[[str, Exception | None], None]


class Meter:
    def __init__(
        self, job: Job, setting: Setting, batch_size: BatchSize, warn: Warn, wake: Callable[[], None]
    ) -> None:
        self._job, self._warn = job, warn
        self.samples = SampleCounter(setting, batch_size, warn)
        self._model_refs, self._optimizers = list(map(weakref.ref, setting.models)), list(setting.optimizers)
        self._device = setting.device or main_device(setting.models)
        self._no_forward_events, self._trainer_step = setting.no_forward_events, setting.trainer_step
        self.patches = Patches(self._missing)
        self.native_thread, self.threads = threading.get_native_id(), torch.get_num_threads()
        self.recorder = Recorder(self._recorder_failed, wake, device_clock(self._device))
        clock = self.recorder.device
        self.allocator = Allocator(clock.cuda, clock.index) if clock else None
        self.columns: list[columns.StepColumn] = [k() for k in subclasses_in(columns, columns.StepColumn)]
        self._bucket_times = BucketTimes(device_clock(self._device)) if job.world_size == 1 else None
        self.pauses = CollectorPauses()
        self.fingerprints = Fingerprinter(job.world_size)
        self.groups: Groups | None = None
        self.gradients: Gradients | None = None
        self.model_calls: ModelCalls | None = None
        self._collectives: Collectives | None = None
        self._horovod: Horovod | None = None
        self._fingerprinted = -1
        self.default_buckets: tuple[int, ...] = ()
        host, node = environment.host_and_node(os.environ)
        self.facts = RankFacts(
            host=host,
            node=node,
            trainer=setting.trainer,
            backend=job.backend_for("cuda" if clock else self._device.type),
            clock="cuda" if self.recorder.device else "host",
            trainer_world_size=setting.world_size,
            step_budget=setting.step_budget,
            debug_level=dist.get_debug_level().name if dist.is_available() else "OFF",
            versions=environment.versions(),
            environment=environment.tuning_variables(os.environ),
            launcher=environment.launcher_variables(os.environ),
            device=self._attempt("describe the device", lambda: describe_device(self._device), Device()),
            loader=self._attempt("describe the loader", lambda: describe_loader(setting.loader), Loader()),
        )
        workers = self.facts.loader.workers
        self.prefetching = Prefetching(setting.iterator) if workers else None
        self.loaders = self._attempt(
            "watch the loaders", lambda: LoaderWatch(self.recorder, setting, job.world_size, warn), None
        )
        self._describe_model()
        self._attempt(
            "read the data set", lambda: self.fingerprints.add_loader(setting.loader, workers), None
        )

    @property
    def _models(self) -> list[torch.nn.Module]:
        return [model for ref in self._model_refs if (model := ref()) is not None]

    def start(self) -> None:
        recorder, patches = self.recorder, self.patches
        self._attempt("hide from torch.compile", lambda: hide_from_compiler("scaleguard."), None)
        if clock := recorder.device:
            patches.require(clock.cuda.CUDAGraph, "capture_begin", clock.capture_begins)
            patches.require(clock.cuda.CUDAGraph, "capture_end", clock.capture_ends)
            newer = getattr(getattr(torch, "accelerator", None), "Graph", None)
            patches.wrap(newer, "capture_begin", clock.capture_begins)
            patches.wrap(newer, "capture_end", clock.capture_ends)
            patches.on_undo(clock.captures.clear)
        if self._job.world_size > 1:
            self._watch_communication()
        if self._no_forward_events:
            self.model_calls = ModelCalls(recorder, self._models, self._add_model)
            self.model_calls.install(patches)
        self.training = Training(
            recorder, self._collectives, self.gradients, self.model_calls, self._watch_optimizer
        )
        self.training.bucket_times = self._bucket_times
        if self.gradients and hasattr(torch.Tensor, "_use_count"):
            self.training.unreduced = UnreducedParameters(self.gradients.wrappers, lambda: self._models)
        self.training.install(patches)
        if self.loaders:
            self.loaders.install(patches)
        for optimizer in self._optimizers:
            self.training.time_optimizer(patches, optimizer)
            self._watch_optimizer(optimizer)
        self.pauses.install(patches)

    def stop(self, failed: bool) -> None:
        """Remove every wrapper, and let go of the user's objects and of the process groups."""
        try:
            try:
                if self.recorder.thread is not None:
                    self._attempt("close the last step", self._step_ends, None)
            finally:
                self.recorder.stop(keep_open_step=not failed)
        finally:
            self._model_refs, self._optimizers, self._trainer_step = [], [], None
            self.samples.close()
            if self.prefetching:
                self.prefetching.close()
            if self._bucket_times:
                self._bucket_times.close()
            self.patches.undo()

    def look_for_model(self) -> None:
        if self.model_calls:
            self.model_calls.look()

    def fingerprint(self, batch: Any) -> None:
        recorder, prints = self.recorder, self.fingerprints
        if prints.wanted and self._fingerprinted != recorder.steps:
            self._fingerprinted = recorder.steps
            try:
                # A second epoch repeats the first one's samples, as it should.
                prints.wanted = recorder.epochs <= 1
                if prints.wanted:
                    prints.add_batch(batch, measure_batch(batch)[0])
            except Exception as error:  # A batch that cannot be read tells nothing, and that is no fault.
                reraise_if_the_jobs(error)
                prints.wanted = False

    def step_begins(self, batch: Any) -> None:
        recorder = self.recorder
        if recorder.thread is None:
            return
        try:
            self._step_ends()
            if self.fingerprints.wanted:
                self.fingerprint(batch)
            if self.prefetching:
                self.prefetching.look()
            recorder.batch_begins(*self.samples.count(batch))
            if self.samples.facts is not self.facts.batching:
                self.facts = replace(self.facts, batching=self.samples.facts)
            for column in self.columns:
                column.step_begins(batch)
            if self.model_calls:
                recorder.flags |= Flag.NO_FORWARD
                self.model_calls.look()
        except Exception as error:
            recorder.fail(error)

    def _step_ends(self) -> None:
        recorder = self.recorder
        if recorder.steps:
            if self._trainer_step:
                recorder.values[0] = int(self._trainer_step()) & 0xFFFFFFFF
            for column in self.columns:
                recorder.values.append(column.step_ends())
        if self.allocator:
            self.allocator.look()
        if self.groups and self.groups.any_unseen() and recorder.steps:
            recorder.flags |= Flag.UNOBSERVED
        if self.model_calls and recorder.steps and self.model_calls.gives_up(recorder.flags):
            advice = self._no_forward_events
            self._warn(f"did not see the step call a model, so forward is counted as `other`; {advice}", None)
        # Lazy modules have their parameters now, and DDP's wrappers have shown themselves.
        if recorder.steps == 1:
            self._describe_model()

    def _add_model(self, model: torch.nn.Module) -> None:
        self._model_refs.append(weakref.ref(model))
        self._describe_model()

    def _describe_model(self) -> None:
        wrappers = self.gradients.wrappers() if self.gradients else []
        models = list({id(model): model for model in (*wrappers, *self._models)}.values())
        model = self._attempt("describe the model", lambda: describe_model(models, self._device), Model())
        if self._job.world_size == 1:
            self.default_buckets = self._attempt("describe the model", lambda: default_buckets(models), ())
        if self._job.library:
            model = replace(model, parallelism="horovod")
        self.facts = replace(self.facts, model=model)

    def _watch_communication(self) -> None:
        if self._job.library:
            self._horovod = Horovod(self.recorder, self.patches, self._job.library)
        elif why := UNTIMED.get(self.facts.model.parallelism):
            self._cannot_measure(why, ("comm",))
        else:
            groups, patches = Groups(), Patches(self._missing)
            self.patches.on_undo(patches.undo)
            patches.on_undo(groups.close)
            collectives = Collectives(self.recorder, groups)
            gradients = Gradients(self.recorder, groups, collectives, self.facts.backend)
            if collectives.install(patches) and gradients.install(patches):
                self.groups, self._collectives, self.gradients = groups, collectives, gradients
            else:
                patches.undo()

    def _watch_optimizer(self, optimizer: Any) -> None:
        if horovod := self._horovod:
            self._attempt("time the optimizer's synchronize", lambda: horovod.watch(optimizer), None)

    def _recorder_failed(self, error: Exception) -> None:
        self.facts = replace(self.facts, stopped_at_step=self.recorder.steps)
        self._warn("stopped measuring", error)

    def _missing(self, name: str, phases: tuple[str, ...]) -> None:
        why = f"{name} is missing from the installed version, or cannot be wrapped"
        self._warn(f"measures less than it could: {why}", None)
        self._cannot_measure(why, phases)

    def _cannot_measure(self, why: str, phases: tuple[str, ...]) -> None:
        self.facts = replace(self.facts, unmeasured=self.facts.unmeasured | dict.fromkeys(phases, why))

    def _attempt(self, what: str, action: Callable[[], T], otherwise: T) -> T:
        try:
            return action()
        except Exception as error:
            self._warn(f"could not {what}", error)
            return otherwise
