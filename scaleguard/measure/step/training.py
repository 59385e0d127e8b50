"""Times backward and the optimizer, and tells the other instruments of them."""

from collections.abc import Sequence
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...records.phases import BEFORE_FORWARD, FORWARD, OPTIMIZER, OTHER, VALIDATION
from ..core.compiler import compiled_autograd
from ..core.instrument import Instrument, Rank
from ..core.passive import is_a, root_nodes
from ..core.tape import UNMARKED_VALIDATION, Entry
from ..core.wrapping import Function
from .forward import ModelCalls

# Where the trainer has no event for the end of forward, backward ends these.
_UNTIL_BACKWARD = (FORWARD, BEFORE_FORWARD, UNMARKED_VALIDATION)


class Training(Instrument):
    def __init__(self, rank: Rank, optimizers: Sequence[Any], calls: ModelCalls | None) -> None:
        super().__init__(rank)
        # An optimizer that is not torch's fires no hooks.
        self._foreign = {type(one) for one in optimizers if not is_a(one, torch.optim.Optimizer)}
        self._ended = _UNTIL_BACKWARD if calls else ()
        self._calls = calls
        self._before_optimizer: dict[int, Entry] = {}  # by optimizer, while it steps
        self._detects_anomalies = False
        self._thread_hooks: list[Any] = []

    def install(self) -> None:
        patches = self.patches
        patches.replace(torch.autograd, "backward", self._timed_backward, "backward")
        patches.replace(torch.optim.Optimizer, "zero_grad", self._timed_zero_grad, "optimizer")
        patches.on_undo(register_optimizer_step_pre_hook(self._optimizer_begins).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._optimizer_ends).remove)
        for kind in self._foreign:
            patches.require(kind, "step", self._foreign_step, "optimizer")

    def step_begins(self, batch: Any) -> None:
        if self.rank.facts.latest.splitting.is_stage:
            self.patches.wrap(torch.autograd, "grad", self._part_of_backward, when=self.recorder.is_training)

    def backward_begins(self, tensors: Any) -> None:
        recorder = self.recorder
        self._detects_anomalies |= torch.is_anomaly_enabled()
        if recorder.device and recorder.backward_thread is None and not compiled_autograd():
            self._thread_hooks += [
                n.register_prehook(recorder.backward_runs_here) for n in root_nodes(tensors)
            ]

    def backward_ends(self) -> None:
        while self._thread_hooks:
            self._thread_hooks.pop().remove()

    def counters(self) -> dict[str, Any]:
        return {"anomaly_detection": self._detects_anomalies}

    def _timed_backward(self, original: Function) -> Function:
        rank, recorder = self.rank, self.recorder

        def backward(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or recorder.current == VALIDATION:
                return original(*args, **kwargs)
            if recorder.thread != get_ident() and not recorder.is_training():
                return original(*args, **kwargs)
            following = recorder.backward_begins()
            try:
                if not rank.is_quiet:
                    tensors = args[0] if args else kwargs.get("tensors", kwargs.get("outputs"))
                    rank.tell("backward_begins", tensors)
                return original(*args, **kwargs)
            finally:
                if following in self._ended:
                    following = OPTIMIZER if self._before_optimizer else OTHER
                recorder.backward_ends(following)
                if not rank.is_quiet:
                    rank.tell("backward_ends")
                if self._calls and following in (OTHER, OPTIMIZER):
                    self._calls.look()

        return backward

    def _timed_zero_grad(self, original: Function) -> Function:
        recorder = self.recorder

        def zero_grad(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or recorder.thread != get_ident() or recorder.current == OPTIMIZER:
                return original(*args, **kwargs)
            previous = recorder.enter(OPTIMIZER, True)
            try:
                return original(*args, **kwargs)
            finally:
                recorder.enter(previous)

        return zero_grad

    def _part_of_backward(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Times part of a backward pass.

        A zero-bubble schedule computes input and weight gradients separately.
        """
        self.rank.tell("backward_is_split")
        return self._timed_backward(original)(*args, **kwargs)

    def _foreign_step(self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._optimizer_begins(optimizer)
        try:
            return original(optimizer, *args, **kwargs)
        finally:
            self._optimizer_ends(optimizer)

    def _optimizer_begins(self, optimizer: Any, args: Any = (), kwargs: Any = None) -> None:
        if is_dynamo_compiling() or (recorder := self.recorder).thread != get_ident():
            return
        if not self.rank.is_quiet:
            self.rank.tell("optimizer_steps", optimizer)
        # A subclass that calls its parent's step fires the hooks twice; the outer call's place is kept.
        if recorder.current != OPTIMIZER:
            self._before_optimizer[id(optimizer)] = recorder.enter(OPTIMIZER, True)

    def _optimizer_ends(self, optimizer: Any, args: Any = (), kwargs: Any = None) -> None:
        if is_dynamo_compiling() or (recorder := self.recorder).thread != get_ident():
            return
        recorder.optimizer_stepped(self.rank.is_brief)
        if not self.rank.is_quiet:
            self.rank.tell("optimizer_stepped", optimizer)
        if (previous := self._before_optimizer.pop(id(optimizer), None)) is not None:
            recorder.enter(previous)
