"""Sees a step call its model, for trainers that have no event for that. Forward begins there."""

import sys
import weakref
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_pre_hook

from ...records.phases import BEFORE_FORWARD, FORWARD, OPTIMIZER, OTHER
from ...records.steps import Flag
from ..core.passive import attribute, named_modules, tensors_of
from ..core.patches import Function, Patches
from ..core.recorder import Recorder
from ..core.tape import UNMARKED_VALIDATION
from ..facts.model import gradient_bytes

# The search for the model ends after this many steps that called none.
MAX_SEARCHED_STEPS = 3
_BESIDE_FORWARD = (BEFORE_FORWARD, OTHER, OPTIMIZER, UNMARKED_VALIDATION)


class ModelCalls:
    """Uses torch's hook for all modules, which no model carries into a copy or a pickle.

    That hook slows every call of a module, so it is there only while a call could change the phase: it is
    taken out again by the call that begins forward.
    """

    def __init__(
        self, recorder: Recorder, models: Iterable[torch.nn.Module], found: Callable[[Any], None]
    ) -> None:
        """`found` is given a model that the step calls and that is none of `models`."""
        self._recorder, self._found = recorder, found
        self._modules = {key: module for model in models for key, module in _weakly(model).items()}
        self._searched_steps = 0
        self._called_first: Any = None
        self._hooks: Any = {}
        self._key = 0
        self._hook, self._compiling = self._called, self.look_away
        self._compiler_callbacks: list[Any] | None = None

    def install(self, patches: Patches) -> None:
        self._patches = patches
        handle = register_module_forward_pre_hook(self._hook)
        self._hooks, self._key = handle.hooks_dict_ref(), handle.id
        self.look_away()
        patches.on_undo(self._remove)

    def look(self) -> None:
        """Watch for the next call of the model."""
        if self._recorder.thread is not None and (self._modules or self._is_searching()):
            if not self._compiler_callbacks and "torch._dynamo.eval_frame" in sys.modules:
                self._keep_from_compiler()
            self._hooks[self._key] = self._hook

    def look_away(self, *_: object) -> None:
        self._hooks.pop(self._key, None)

    def is_in_evaluation_mode(self) -> bool | None:
        if (model := self._called_first and self._called_first()) is None:
            return None
        # A wrapper such as DDP stays in training mode when `eval()` is called on the module inside it.
        inner = (attribute(model, "_modules") or {}).get("module")
        return attribute(model, "training") is False or attribute(inner, "training") is False

    def gives_up(self, flags: int) -> bool:
        """Take note of a step that has ended. Returns whether the search has just ended without a model."""
        self._searched_steps += 1 if flags & Flag.NO_FORWARD else MAX_SEARCHED_STEPS + 2
        return self._searched_steps == MAX_SEARCHED_STEPS + 1

    def _is_searching(self) -> bool:
        return self._searched_steps <= MAX_SEARCHED_STEPS

    def _called(self, module: Any, *_: Any) -> None:
        recorder = self._recorder
        if is_dynamo_compiling() or recorder.thread != get_ident():
            return
        known = self._modules.get(id(module))
        if recorder.held is not None or not ((known and known() is module) or self._adopt(module)):
            recorder.beats += 1
            return
        current = recorder.current
        after_training = recorder.in_callback() or recorder.out_of_batches or recorder.flags & Flag.UPDATED
        if after_training and not torch.is_grad_enabled() and not attribute(module, "training"):
            if current in _BESIDE_FORWARD or recorder.in_callback():
                recorder.enter(UNMARKED_VALIDATION)
        elif current in _BESIDE_FORWARD:
            # Forward lasts until backward begins, so that it holds the loss too.
            recorder.flags &= ~Flag.NO_FORWARD
            recorder.enter(FORWARD)
            self.look_away()
        recorder.beats += 1

    def _adopt(self, module: Any) -> bool:
        if self._recorder.current != BEFORE_FORWARD or not self._is_searching():
            return False
        try:
            if not gradient_bytes(tensors_of(module)):
                return False
            self._modules |= _weakly(module)
            self._called_first = self._called_first or weakref.ref(module)
            self._found(module)
        except Exception as error:
            self._recorder.fail(error)
        return True

    def _keep_from_compiler(self) -> None:
        """torch.compile must never meet the hook. It would warn of it, and compile again when it goes."""
        dynamo = sys.modules.get("torch._dynamo")
        callbacks = getattr(getattr(dynamo, "callback_handler", None), "start_callbacks", None)
        if callbacks is not None:
            # `torch._dynamo.reset` empties this list, which brings us here again.
            callbacks.append(self._compiling)
            self._compiler_callbacks = callbacks
        compiled = getattr(sys.modules["torch._dynamo.eval_frame"], "OptimizedModule", None)
        if compiled is not None and "__call__" in vars(compiled):
            self._patches.wrap(compiled, "__call__", self._without_hook)
        # A strict export asks whether there is any hook before the compiler's callbacks run.
        for module in ("torch._dynamo.convert_frame", "torch._dynamo.functional_export"):
            self._patches.wrap(sys.modules.get(module), "get_traced_fn", self._after_looking_away)

    def _after_looking_away(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.look_away()
            return original(*args, **kwargs)

        return call

    def _without_hook(self, original: Function) -> Function:
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self._key not in self._hooks:
                return original(module, *args, **kwargs)
            self._called(module)
            still_looking = self._hooks.pop(self._key, None)
            try:
                return original(module, *args, **kwargs)
            finally:
                if still_looking:
                    self.look()

        return call

    def _remove(self) -> None:
        self.look_away()
        self._modules, self._called_first = {}, None
        if self._compiler_callbacks and self._compiling in self._compiler_callbacks:
            self._compiler_callbacks.remove(self._compiling)


def _weakly(model: torch.nn.Module) -> "dict[int, weakref.ref[Any]]":
    """A run may outlast its model, whose memory the program then needs."""
    return {id(module): weakref.ref(module) for _, module in named_modules(model)}
