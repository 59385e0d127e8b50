"""Turns an Engine's events into phases, and times each handler by name."""

import functools
import os
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from torch.compiler import is_dynamo_compiling

from scaleguard.measure.core.passive import attribute, class_name
from scaleguard.measure.loop import Function, Loop
from scaleguard.records.phases import CHECKPOINT, DATA, OTHER, VALIDATION

MAX_HANDLERS = 1024


class _TimedHandlers(list[Any]):
    """An event's handlers. The engine's own loop runs them, and this notes where each one begins."""

    loop: Loop
    slots: dict[int, tuple[Any, int | None]]
    firing = False

    def __iter__(self) -> Iterator[Any]:
        firing, self.firing = self.firing, False
        return map(self._begin, list.__iter__(self)) if firing else list.__iter__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

    def _begin(self, handler: Any) -> Any:
        known = self.slots.get(id(handler[0]))
        if known is None:
            name = _name_of(handler[0])
            known = handler[0], None if name is None else self.loop.callback(name)
            if len(self.slots) < MAX_HANDLERS:
                self.slots[id(handler[0])] = known
        if known[1] is not None:
            self.loop.enter(known[1])
        return handler


class EngineEvents:
    def __init__(self, engine: Engine, finish: Callable[..., Any], done: Callable[[], None]) -> None:
        self._engine, self._finish, self._done = engine, finish, done
        self._iteration = 0  # of the latest step that has begun

    def steps_done(self) -> int:
        return self._iteration

    def watch(self, loop: Loop) -> None:
        self._loop = loop
        loop.on_stop(self._restore_lists)
        for name, install in (
            ("_fire_event", functools.partial(loop.replace, make=self._timed_fire)),
            ("_handle_exception", functools.partial(loop.wrap, around=self._end_on_error, always=True)),
        ):
            if not hasattr(Engine, name) or not install(Engine, name):
                raise AttributeError(f"this version of Ignite has no Engine.{name}")
        loop.wrap(Engine, "run", self._other_engine, "validation")
        loop.time_calls(self._engine, "_setup_engine", DATA, "data")
        loop.time_calls(Checkpoint, "__call__", CHECKPOINT, "checkpoint")
        loop.epoch_begins()

    def step_begins(self) -> int:
        state = self._engine.state
        self._iteration = self._iteration or state.iteration - 1  # A resumed engine has done some already.
        slot = self._loop.step_begins(state.batch)
        self._iteration = state.iteration
        return slot

    def _timed_fire(self, original: Function) -> Function:
        engine, loop, by_event = self._engine, self._loop, self._engine._event_handlers
        slots: dict[int, tuple[Any, int | None]] = {}
        # Looking a member of an enum up is slow, and these come on every step.
        step_began, step_ended, raised = (
            Events.ITERATION_STARTED,
            Events.ITERATION_COMPLETED,
            Events.EXCEPTION_RAISED,
        )
        fetch_began, fetch_ended = Events.GET_BATCH_STARTED, Events.GET_BATCH_COMPLETED
        # So is hashing one. Ignite appends to these lists, so an empty one shows that there is no handler.
        before_fetch, after_fetch, before_step = (
            by_event[one] for one in (fetch_began, fetch_ended, step_began)
        )

        def fire(owner: Engine, /, *args: Any, **kwargs: Any) -> Any:
            event = args[0] if args else kwargs.get("event_name")
            if is_dynamo_compiling() or (event is fetch_ended and not after_fetch):
                return original(owner, *args, **kwargs)
            if not loop.is_measuring() or owner is not engine or event is raised:
                # A fault of ours may have stopped the measuring.
                if owner is engine and not loop.is_nested() and self._ends_run(event):
                    return self._last_event(original, owner, *args, **kwargs)
                return original(owner, *args, **kwargs)
            if event is step_began:
                following: Any = self.step_begins()
                if not before_step:
                    loop.enter(following)
                    return original(owner, *args, **kwargs)
            elif event is step_ended:
                loop.step_ends()
                following = OTHER
            elif event is fetch_began:
                loop.fetch_begins()
                if not before_fetch:
                    return original(owner, *args, **kwargs)
                following = DATA
            elif event is fetch_ended:
                following = DATA  # This lasts only the moment until the step begins.
            elif self._ends_run(event):
                return self._last_event(original, owner, *args, **kwargs)
            else:
                following = self._rarer_event(event)
            if (handlers := by_event.get(event)) and loop.is_measuring():
                if type(handlers) is not _TimedHandlers:
                    handlers = by_event[event] = _TimedHandlers(handlers)
                    handlers.loop, handlers.slots = loop, slots
                handlers.firing = True
            try:
                return original(owner, *args, **kwargs)
            finally:
                loop.enter(following)

        return fire

    def _rarer_event(self, event: Any) -> Any:
        """Handles an event that not every step has, and returns the slot that follows its handlers."""
        if event is Events.DATALOADER_STOP_ITERATION:
            self._loop.fetch_begins()
            return DATA
        if event is Events.EPOCH_STARTED:
            self._loop.epoch_begins()
        elif event is Events.EPOCH_COMPLETED:
            self._loop.epoch_ends()
        else:
            return self._loop.current  # The event is the user's own, fired from the step or a handler.
        return OTHER

    def _ends_run(self, event: Any) -> bool:
        skips_completed = event is Events.TERMINATE and self._engine.should_terminate == "skip_completed"
        return event is Events.COMPLETED or event is Events.INTERRUPT or skips_completed

    def _last_event(self, fire: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Ends the run, then fires the event.

        Its handlers are not in the last step, but are watched for hangs.
        """
        self._finish(failed=False)
        try:
            return fire(*args, **kwargs)
        finally:
            self._done()

    def _end_on_error(self, original: Function, owner: Engine, /, *args: Any, **kwargs: Any) -> Any:
        # A handler of EXCEPTION_RAISED, even a removed one, would swallow the user's exception.
        goes_on = False
        try:
            result = original(owner, *args, **kwargs)
            goes_on = owner._dataloader_iter is not None  # The user's handler caught it, inside an epoch.
            return result
        finally:
            if owner is self._engine and not goes_on and not self._loop.is_nested():
                self._finish(failed=True)

    def _other_engine(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not self._loop.in_callback():  # An engine that the step function runs is part of the step.
            return original(*args, **kwargs)
        with self._loop.during(VALIDATION), self._loop.nested_trainer():
            return original(*args, **kwargs)

    def _restore_lists(self) -> None:
        by_event = self._engine._event_handlers
        by_event.update({event: some[:] for event, some in by_event.items() if type(some) is _TimedHandlers})


def _name_of(handler: Any) -> str | None:
    """The name to report a handler by, or None for our own."""
    while type(handler) is functools.partial or (
        type(handler) is FunctionType and "_parent" in vars(handler)
    ):
        inner = handler.func if type(handler) is functools.partial else vars(handler).get("__wrapped__")
        if inner is None:
            break
        handler = inner
    if type(handler) is MethodType and type(function := handler.__func__) is FunctionType:
        ours = (function.__module__ or "").startswith("scaleguard.")
        return None if ours else f"{class_name(handler.__self__)}.{function.__name__}"
    if type(handler) is not FunctionType:
        return name if type(name := attribute(handler, "__name__")) is str else class_name(handler)
    if handler.__name__ == "<lambda>":
        code = handler.__code__
        return f"the lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return handler.__name__
