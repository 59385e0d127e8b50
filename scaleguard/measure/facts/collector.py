"""Collects a rank's facts, and what could not be measured."""

import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from msgspec.structs import replace

from ...autostart import applied
from ...records.facts import Device, Loader, Model, RankFacts
from . import environment
from .job import Job
from .loader import describe_loader
from .model import describe_device, describe_model

if TYPE_CHECKING:
    from ..loop import Setting

T = TypeVar("T")
Warn = Callable[[str, Exception | None], None]


class Facts:
    def __init__(self, job: Job, setting: "Setting", device: torch.device, clock: str, warn: Warn) -> None:
        self._job, self._device, self._warn = job, device, warn
        self._models = list(map(weakref.ref, setting.models))
        host, node = environment.host_and_node(os.environ)
        # Whenever this is replaced, rank 0 gets the new one.
        self.latest = RankFacts(
            host=host,
            node=node,
            trainer=setting.trainer,
            backend=job.backend_for("cuda" if clock == "cuda" else device.type),
            clock=clock,
            trainer_world_size=setting.world_size,
            step_budget=setting.step_budget,
            debug_level=dist.get_debug_level().name if dist.is_available() else "OFF",
            versions=environment.versions(),
            environment=environment.tuning_variables(os.environ),
            launcher=environment.launcher_variables(os.environ),
            device=self.attempt("describe the device", lambda: describe_device(device), Device()),
            loader=self.attempt("describe the loader", lambda: describe_loader(setting.loader), Loader()),
        )
        self.describe_models()
        self.note_applied()

    def note_applied(self) -> None:
        if applied.waiting is not self.latest.not_applied:
            self.update(applied=applied.in_effect, not_applied=applied.waiting)

    def update(self, **fields: Any) -> None:
        self.latest = replace(self.latest, **fields)

    def models(self) -> list[torch.nn.Module]:
        return [model for ref in self._models if (model := ref()) is not None]

    def add_model(self, model: torch.nn.Module) -> None:
        if all(one is not model for one in self.models()):
            self._models = [*map(weakref.ref, self.models()), weakref.ref(model)]
            self.describe_models()

    def describe_models(self) -> None:
        model = self.attempt(
            "describe the model", lambda: describe_model(self.models(), self._device), Model()
        )
        if self._job.library:
            model = replace(model, parallelism="horovod")
        if model != self.latest.model:
            self.update(model=model)

    def missing(self, name: str, phases: tuple[str, ...] = ()) -> None:
        why = f"{name} is missing from the installed version, or cannot be wrapped"
        self._warn(f"measures less than it could: {why}", None)
        self.cannot_measure(why, *phases)

    def cannot_measure(self, why: str, *phases: str) -> None:
        if not self.latest.unmeasured.keys() >= set(phases):
            self.update(unmeasured=dict.fromkeys(phases, why) | self.latest.unmeasured)

    def attempt(self, what: str, action: Callable[[], T], otherwise: T) -> T:
        try:
            return action()
        except Exception as error:
            self._warn(f"could not {what}", error)
            return otherwise
