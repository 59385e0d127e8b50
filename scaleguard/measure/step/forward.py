"""Sees a step call its model, for trainers that have no event for that. Forward begins there."""

import sys
import time
import weakref
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_pre_hook

from ...records.phases import BEFORE_FORWARD, FORWARD, OPTIMIZER, OTHER
from ...records.steps import Flag
from ..batches.contents import is_no_batch
from ..core.instrument import Instrument, Rank
from ..core.passive import attribute, named_modules, tensors_of
from ..core.tape import UNMARKED_VALIDATION
from ..core.wrapping import Function, always
from ..facts.model import gradient_bytes
from ..stacks.frames import frames_of, module_of

# The search for the model ends after this many steps that called none.
MAX_SEARCHED_STEPS = 3
# A call of the model is late if it comes this long after the batch, which is too short to be diagnosed.
LATE_S = 0.00025
# Older late calls count with this weight. From a count of LATE_CALLS on, brief steps use the hook too.
LATE_MEMORY, LATE_CALLS = 0.99, 1.5
_BESIDE_FORWARD = (BEFORE_FORWARD, OTHER, OPTIMIZER, UNMARKED_VALIDATION)


class ModelCalls(Instrument):
    """Uses torch's hook for all modules, which no model carries into a copy or a pickle.

    That hook slows every call of a module, so it is there only while a call could change the phase: it is
    taken out again by the call that begins forward. A step without a batch keeps it while a later call may
    still bring its input, or a part of the model that is not known yet.

    Where the model is called as soon as the batch has come, forward begins with the batch in brief steps, and
    the hook is there only after their backward pass.
    """

    def __init__(self, rank: Rank, advice: str) -> None:
        """`advice` tells the user what to do if no model is seen."""
        super().__init__(rank)
        self._is_prompt = False  # whether forward may begin with the batch in a brief step
        self._advice = advice
        self._modules = {key: one for model in rank.facts.models() for key, one in _weakly(model).items()}
        self._searched_steps = 0
        self._began_at = self._late_calls = 0.0
        self._was_prompt = False  # whether the model was called in time in the latest step that was watched
        self._called_first: Any = None
        # No loader shows validation in a step without a batch, so it is known by the mode of these modules.
        self._seen_training: set[int] = set()
        self._hooks: Any = {}
        self._key = 0
        self.look_away: Callable[[], object] = lambda: None  # This takes the hook out.
        self._hook, self._compiling = self._called, self._compilation_begins
        self._causes_recompiles = self._has_no_batch = False
        self._compiler_callbacks: list[Any] | None = None

    def install(self) -> None:
        self.patches.on_undo(self._remove)
        handle = register_module_forward_pre_hook(self._hook)
        self._hooks, self._key = handle.hooks_dict_ref(), handle.id
        self.look_away = partial(self._hooks.pop, self._key, None)
        self.look_away()

    def fetch_begins(self) -> None:
        self.look_away()

    def step_returns(self) -> None:
        self.look()

    def step_begins(self, batch: Any) -> None:
        self._has_no_batch = is_no_batch(batch)

    def first_phase(self) -> int:
        """The phase that the step function begins with. It is asked once the instruments are done."""
        if self._is_prompt and self.rank.is_brief:
            return FORWARD
        self._late_calls = LATE_MEMORY * self._late_calls + (not self._was_prompt)
        self._is_prompt = self._late_calls < LATE_CALLS and self.recorder.device is None
        self._began_at, self._was_prompt = time.perf_counter(), False
        self.recorder.flag(Flag.NO_FORWARD)
        self.look()
        return BEFORE_FORWARD

    def step_ends(self) -> None:
        self._searched_steps += 1 if self.recorder.flags & Flag.NO_FORWARD else MAX_SEARCHED_STEPS + 2
        if self._searched_steps == MAX_SEARCHED_STEPS + 1:
            unseen = "did not see the step call a model, so forward is counted as `other`"
            self.rank.warn(f"{unseen}; {self._advice}", None)

    def look(self) -> None:
        """Watch for the next call of the model."""
        if (
            self._key not in self._hooks
            and self.recorder.thread is not None
            and not self._causes_recompiles
            and (self._modules or self._is_searching())
        ):
            if not self._compiler_callbacks and "torch._dynamo.eval_frame" in sys.modules:
                self._keep_from_compiler()
            self._hooks[self._key] = self._hook

    def is_in_evaluation_mode(self) -> bool | None:
        if (model := self._called_first and self._called_first()) is None:
            return None
        # A wrapper such as DDP stays in training mode when `eval()` is called on the module inside it.
        inner = (attribute(model, "_modules") or {}).get("module")
        return attribute(model, "training") is False or attribute(inner, "training") is False

    def _is_searching(self) -> bool:
        is_early = self._has_no_batch and self.recorder.steps <= MAX_SEARCHED_STEPS
        return is_early or self._searched_steps <= MAX_SEARCHED_STEPS

    def _called(self, module: Any, args: Any = (), kwargs: Any = None) -> None:
        recorder = self.recorder
        if is_dynamo_compiling() or not recorder.is_measuring():
            return
        known = self._modules.get(id(module))
        if not ((known and known() is module) or self._adopt(module)):
            return
        current = recorder.current
        after_training = recorder.in_callback() or recorder.out_of_batches or recorder.flags & Flag.UPDATED
        is_training = (after_training or self._has_no_batch) and attribute(module, "training")
        may_validate = not torch.is_grad_enabled() or id(module) in self._seen_training
        if after_training and may_validate and not is_training:
            if current in _BESIDE_FORWARD or recorder.in_callback():
                recorder.enter(UNMARKED_VALIDATION)
        elif current in _BESIDE_FORWARD or (self._has_no_batch and current == FORWARD):
            if self._has_no_batch and torch.is_grad_enabled():
                if not args and kwargs is None:  # torch does not pass kwargs to a global module hook.
                    kwargs = sys._getframe(1).f_locals.get("kwargs")
                self._seen_training.update([id(module)] * bool(is_training))
                self.rank.tell("model_is_called", module, _inputs(args, kwargs))
            self._was_prompt |= time.perf_counter() - self._began_at < LATE_S
            # Forward lasts until backward begins, so that it holds the loss too.
            recorder.forward_begins()
            if not (self._has_no_batch and self._expects_more_calls()):
                self.look_away()

    def _expects_more_calls(self) -> bool:
        splitting = self.rank.facts.latest.splitting
        is_first_stage = splitting.is_stage and splitting.upstream is None
        return is_first_stage or self._is_searching() or not torch.is_grad_enabled()

    def _adopt(self, module: Any) -> bool:
        # A closure calls the model inside the optimizer's step.
        places = (BEFORE_FORWARD, OPTIMIZER, *(OTHER, FORWARD) * self._has_no_batch)
        if self.recorder.current not in places or not self._is_searching():
            return False
        try:
            if not gradient_bytes(tensors_of(module)):
                return False
            self._modules |= _weakly(module)
            self._called_first = self._called_first or weakref.ref(module)
            self.rank.facts.add_model(module)
        except Exception as error:
            self.recorder.fail(error)
        return True

    def _keep_from_compiler(self) -> None:
        """Hides the hook from torch.compile, which would warn about it and recompile when it is removed."""
        dynamo = sys.modules.get("torch._dynamo")
        callbacks = getattr(getattr(dynamo, "callback_handler", None), "start_callbacks", None)
        if callbacks is not None:
            # `torch._dynamo.reset` empties this list, which brings us here again.
            callbacks.append(self._compiling)
            self._compiler_callbacks = callbacks
        compiled = getattr(sys.modules["torch._dynamo.eval_frame"], "OptimizedModule", None)
        if compiled is not None and "__call__" in vars(compiled):
            self.patches.wrap(compiled, "__call__", self._without_hook, always)
        # A strict export asks whether there is any hook before the compiler's callbacks run.
        for module in ("torch._dynamo.convert_frame", "torch._dynamo.functional_export"):
            self.patches.wrap(sys.modules.get(module), "get_traced_fn", self._after_looking_away, always)

    def _compilation_begins(self, *_: object) -> None:
        """Removes the hook as a compilation begins, and for good if it would cause recompilations.

        Older torch recompiles a function whenever it finds a hook that was not there at first. That does not
        matter for an export, which is never run again.
        """
        is_in_the_way = self._key in self._hooks and self.recorder.current != OPTIMIZER
        if is_in_the_way and torch.__version__ < "2.13":
            modules = map(module_of, frames_of(get_ident()))
            self._causes_recompiles |= not any(one.startswith("torch.export") for one in modules)
        self.look_away()

    def _after_looking_away(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self.look_away()
        return original(*args, **kwargs)

    def _without_hook(self, original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._key not in self._hooks:
            return original(module, *args, **kwargs)
        self._called(module, args, kwargs)
        still_looking = self._hooks.pop(self._key, None)
        try:
            return original(module, *args, **kwargs)
        finally:
            if still_looking:
                self.look()

    def _remove(self) -> None:
        self.look_away()
        self._modules, self._called_first = {}, None
        if self._compiler_callbacks and self._compiling in self._compiler_callbacks:
            self._compiler_callbacks.remove(self._compiling)


def _inputs(args: tuple[Any, ...], kwargs: Any) -> Any:
    """A call's arguments in the form of a batch."""
    given = args or tuple(kwargs.values() if type(kwargs) is dict else ())
    return given[0] if len(given) == 1 else args or kwargs


def _weakly(model: torch.nn.Module) -> "dict[int, weakref.ref[Any]]":
    """Weak references to the model's modules, by id. The program may free the model while the run goes on."""
    return {id(module): weakref.ref(module) for _, module in named_modules(model)}
