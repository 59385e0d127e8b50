"""Turns an Engine's events into phases, and times each handler by name."""

import functools
import os
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

from scaleguard.measure.meter import Meter
from scaleguard.measure.patches import Function, timed_as
from scaleguard.measure.recorder import Recorder
from scaleguard.measure.tape import LEAD_IN, Entry
from scaleguard.records.phases import CHECKPOINT, DATA, OTHER, VALIDATION
from scaleguard.records.steps import Flag

from .models import ModelCalls

MAX_HANDLERS = 1024


class _TimedHandlers(list[Any]):
    """An event's handlers. The engine's own loop runs them; this notes where each one begins."""

    recorder: Recorder
    slots: dict[int, tuple[Any, int | None]]
    firing = False

    def __iter__(self) -> Iterator[Any]:
        firing, self.firing = self.firing, False
        return self._timed() if firing else list.__iter__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

    def _timed(self) -> Iterator[Any]:
        recorder, slots = self.recorder, self.slots
        for handler in list.__iter__(self):
            known = slots.get(id(handler[0]))
            if known is None:
                name = _name_of(handler[0])
                known = handler[0], None if name is None else recorder.callback_slot(name)
                if len(slots) < MAX_HANDLERS:
                    slots[id(handler[0])] = known
            if known[1] is not None:
                recorder.enter(known[1])
            yield handler


def watch_engine(engine: Engine, meter: Meter, finish: Callable[..., Any]) -> None:
    recorder, patches, models = meter.recorder, meter.patches, ModelCalls(meter)
    slots: dict[int, tuple[Any, int | None]] = {}
    by_event = engine._event_handlers
    fetch_began, fetch_ended, ran_dry = (
        Events.GET_BATCH_STARTED,
        Events.GET_BATCH_COMPLETED,
        Events.DATALOADER_STOP_ITERATION,
    )
    step_began, step_ended, raised = (
        Events.ITERATION_STARTED,
        Events.ITERATION_COMPLETED,
        Events.EXCEPTION_RAISED,
    )

    def timed_fire(original: Function) -> Function:
        def fire(owner: Engine, event: Any, /, *args: Any, **kwargs: Any) -> Any:
            if owner is not engine or event is raised:
                recorder.beats += recorder.thread == get_ident()
                return original(owner, event, *args, **kwargs)
            following: Entry
            if event is step_began:
                meter.batch_begins(engine.state.batch)
                recorder.flags |= Flag.NO_FORWARD
                following = LEAD_IN
            elif event is step_ended:
                if models.searching:
                    models.step_done()
                following = OTHER
            elif event is fetch_began or event is ran_dry:
                recorder.fetch_begins(DATA)
                following = DATA
            elif event is fetch_ended:
                following = DATA  # for the moment until the step begins
            else:
                following = rarer_event(event, recorder.current)
            handlers = by_event.get(event)
            if handlers and recorder.thread == get_ident():
                if type(handlers) is not _TimedHandlers:
                    handlers = by_event[event] = _TimedHandlers(handlers)
                    handlers.recorder, handlers.slots = recorder, slots
                handlers.firing = True
            try:
                # Unpacking nothing makes a call several times as slow.
                return original(owner, event, *args, **kwargs) if args or kwargs else original(owner, event)
            finally:
                if recorder.current != following:
                    recorder.enter(following)

        return fire

    def rarer_event(event: Any, current: Entry) -> Entry:
        """Returns the phase that follows the event's handlers."""
        skips_completed = event is Events.TERMINATE and engine.should_terminate == "skip_completed"
        if event is Events.COMPLETED or event is Events.INTERRUPT or skips_completed:
            finish(failed=False)
        elif event is Events.EPOCH_STARTED:
            recorder.epoch_begins()
        elif event is Events.EPOCH_COMPLETED:
            recorder.out_of_batches = True
        else:
            return current  # the user's own, fired from the step or a handler
        return OTHER

    def ending_on_error(original: Function) -> Function:
        # A handler of EXCEPTION_RAISED, even a removed one, would swallow the user's exception.
        def handle(owner: Engine, *args: Any) -> Any:
            goes_on = False
            try:
                result = original(owner, *args)
                goes_on = owner._dataloader_iter is not None  # the user's handler took it, inside an epoch
                return result
            finally:
                if owner is engine and not goes_on:
                    finish(failed=True)

        return handle

    def other_engines(original: Function) -> Function:
        validating = timed_as(recorder, VALIDATION)(original)

        def run(owner: Engine, *args: Any, **kwargs: Any) -> Any:
            return (validating if recorder.in_callback() else original)(owner, *args, **kwargs)

        return run

    def restore_lists() -> None:
        by_event.update(
            {event: handlers[:] for event, handlers in by_event.items() if type(handlers) is _TimedHandlers}
        )

    patches.on_undo(restore_lists)
    for name, make in (("_fire_event", timed_fire), ("_handle_exception", ending_on_error)):
        if not patches.wrap(Engine, name, make):
            raise AttributeError(f"this version of Ignite has no Engine.{name}")
    patches.wrap(Engine, "run", other_engines)
    patches.wrap(Engine, "_setup_engine", timed_as(recorder, DATA))
    patches.wrap(Checkpoint, "__call__", timed_as(recorder, CHECKPOINT))
    recorder.epoch_begins()


def _name_of(handler: Any) -> str | None:
    """None for our own."""
    try:
        while isinstance(handler, functools.partial) or hasattr(handler, "_parent"):
            handler = handler.func if isinstance(handler, functools.partial) else handler.__wrapped__
        if (getattr(handler, "__module__", None) or "").startswith("scaleguard."):
            return None
        if hasattr(handler, "__self__"):
            return f"{type(handler.__self__).__name__}.{handler.__name__}"
        name = getattr(handler, "__name__", None) or type(handler).__name__
        if name == "<lambda>":
            code = handler.__code__
            return f"the lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
        return str(name)
    except Exception:
        return type(handler).__name__
