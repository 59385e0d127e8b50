"""Sees the step function call its model, which is where `to_device` ends and `forward` begins."""

from collections.abc import Iterable, Iterator
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from scaleguard.measure.meter import Meter
from scaleguard.measure.patches import Function
from scaleguard.measure.tape import LEAD_IN
from scaleguard.records.phases import FORWARD, OPTIMIZER, OTHER, VALIDATION
from scaleguard.records.steps import Flag

# A step that never calls a model may call its parts: `model.module(x)`, `model.encoder(x)`.
MAX_DEPTH = 3
NOT_SEEN = (
    "did not see the step call a model, so forward is counted as `other`; "
    "pass the module that it calls, as in attach(trainer, model=model)"
)


class ModelCalls:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._ids: set[int] = set()
        self._modules: list[torch.nn.Module] = []
        self._depth = 0
        self.searching = True  # until a step is seen to call a model, or there is nowhere left to look
        self._watch(meter.setting.models)

    def step_done(self) -> None:
        self.searching = bool(self._meter.recorder.flags & Flag.NO_FORWARD)
        if self.searching:
            self._depth += 1
            self._watch([part for module in self._modules for part in _parts(module)])
            if self._depth > MAX_DEPTH or not self._modules:
                self.searching = False
                self._meter.warn(NOT_SEEN, None)

    def _watch(self, modules: Iterable[torch.nn.Module]) -> None:
        # The class is wrapped, not hooked: a hook would be saved and copied with the user's model.
        self._modules = list(modules)
        for module in self._modules:
            self._ids.add(id(module))
            self._meter.patches.wrap(type(module), "__call__", self._noting_call)

    def _noting_call(self, original: Function) -> Function:
        recorder, ids = self._meter.recorder, self._ids

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and id(module) in ids and recorder.thread == get_ident():
                # Forward lasts until backward begins, so that it holds the loss too.
                if recorder.current in (LEAD_IN, OTHER, OPTIMIZER):
                    recorder.flags &= ~Flag.NO_FORWARD
                    recorder.enter(FORWARD)
                elif recorder.in_callback() and not module.training and not torch.is_grad_enabled():
                    recorder.enter(VALIDATION)  # a hand-written loop, which lasts to the end of its handler
                else:
                    recorder.beats += 1
            return original(module, *args, **kwargs)

        return call


def _parts(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict):
            yield from _parts(child)
        else:
            yield child
