"""Times backward and the optimizer, which look the same under every trainer."""

from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...records.phases import BACKWARD, BEFORE_FORWARD, CHECKPOINT, FORWARD, OPTIMIZER, OTHER, VALIDATION
from ...records.steps import Flag
from ..checks.unreduced import UnreducedParameters
from ..collectives.calls import Collectives
from ..collectives.gradients import Gradients, compiled_autograd
from ..core.passive import is_a, root_nodes
from ..core.patches import Function, Patches, timed_as
from ..core.recorder import Recorder
from ..core.tape import UNMARKED_VALIDATION, Entry
from .buckets import LAST_STEP, BucketTimes
from .forward import ModelCalls


class Training:
    def __init__(
        self,
        recorder: Recorder,
        collectives: Collectives | None,
        gradients: Gradients | None,
        model_calls: ModelCalls | None,
        new_optimizer: Callable[[Any], None],
    ) -> None:
        self.anomaly_detection = False
        self.bucket_times: BucketTimes | None = None
        self.unreduced: UnreducedParameters | None = None
        self._recorder, self._collectives, self._gradients = recorder, collectives, gradients
        self._model_calls, self._new_optimizer = model_calls, new_optimizer
        self._optimizer_type: type | None = None
        self._before_optimizer: dict[int, Entry] = {}  # by optimizer, while it steps

    def install(self, patches: Patches) -> None:
        recorder = self._recorder
        reductions = ["comm"] if self._gradients else []
        patches.require(torch.autograd, "backward", self._timed_backward, "backward", *reductions)
        patches.require(torch.optim.Optimizer, "zero_grad", timed_as(recorder, OPTIMIZER), "optimizer")
        patches.require(torch.serialization, "_save", timed_as(recorder, CHECKPOINT), "checkpoint")
        patches.on_undo(register_optimizer_step_pre_hook(self._optimizer_begins).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._optimizer_ends).remove)

    def time_optimizer(self, patches: Patches, optimizer: Any) -> None:
        """Time an optimizer that is not torch's, and so fires no hooks."""

        def make(original: Function) -> Function:
            def step(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
                self._optimizer_begins(owner)
                try:
                    return original(owner, *args, **kwargs)
                finally:
                    self._optimizer_ends(owner)

            return step

        if not is_a(optimizer, torch.optim.Optimizer):
            patches.require(type(optimizer), "step", make, "optimizer")

    def _timed_backward(self, original: Function) -> Function:
        recorder, collectives, gradients = self._recorder, self._collectives, self._gradients

        def backward(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            ours = recorder.thread == get_ident() or (collectives and collectives.on_training_thread())
            if not ours or recorder.current == VALIDATION:
                return original(*args, **kwargs)
            outermost, handle = not recorder.backward_depth, None
            tensors = args[0] if args else kwargs.get("tensors")
            previous = recorder.enter(BACKWARD)
            timers: list[Any] = []
            noting: list[Any] = []
            nested = recorder.held is not None
            recorder.flags |= Flag.BACKWARD
            try:
                if torch.is_anomaly_enabled():
                    self.anomaly_detection = True
                if recorder.device and recorder.backward_thread is None and not compiled_autograd():
                    noting = [node.register_prehook(self._note_thread) for node in root_nodes(tensors)]
                if self.unreduced and self.unreduced.suspects:
                    self.unreduced.backward_begins(tensors, recorder.steps)
                if gradients:
                    handle = gradients.backward_begins(tensors, outermost)
                elif recorder.steps <= LAST_STEP and self.bucket_times and outermost and not nested:
                    timers = self.bucket_times.backward_begins(tensors, recorder.steps)
            except Exception as error:
                recorder.fail(error)
            recorder.backward_depth += 1
            try:
                return original(*args, **kwargs)
            finally:
                recorder.backward_depth -= 1
                # Where no event ends forward, backward does.
                if self._model_calls and previous in (FORWARD, BEFORE_FORWARD, UNMARKED_VALIDATION):
                    previous = OPTIMIZER if self._before_optimizer else OTHER
                    self._model_calls.look()
                recorder.enter(previous)
                try:
                    if handle:
                        handle.remove()
                    for hook in (*timers, *noting):
                        hook.remove()
                    if timers and self.bucket_times:
                        self.bucket_times.mark()
                    if gradients and outermost:
                        gradients.backward_ends()
                except Exception as error:
                    recorder.fail(error)

        return backward

    def _note_thread(self, _: Any) -> None:
        self._recorder.backward_thread = get_ident()

    def _optimizer_begins(self, optimizer: Any, *_: Any) -> None:
        recorder = self._recorder
        if is_dynamo_compiling() or recorder.thread != get_ident():
            return
        if type(optimizer) is not self._optimizer_type:
            self._optimizer_type = type(optimizer)
            self._new_optimizer(optimizer)
        # A subclass that calls its parent's step fires the hooks twice; the outer call's place is kept.
        previous = recorder.enter(OPTIMIZER, inner=True)
        if previous != OPTIMIZER:
            self._before_optimizer[id(optimizer)] = previous

    def _optimizer_ends(self, optimizer: Any, *_: Any) -> None:
        recorder = self._recorder
        if is_dynamo_compiling() or recorder.thread != get_ident():
            return
        recorder.flags |= Flag.UPDATED
        if recorder.device:
            recorder.device.launched = True
        if self._collectives:
            self._collectives.fresh_gradients = False
        if self.unreduced and recorder.held is None:
            try:
                self.unreduced.optimizer_stepped(optimizer, recorder.steps, recorder.epochs)
            except Exception as error:
                recorder.fail(error)
        previous = self._before_optimizer.pop(id(optimizer), None)
        if previous is not None:
            recorder.enter(previous)
