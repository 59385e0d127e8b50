"""The handler that users attach."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from ignite.engine import Engine, Events

from scaleguard.errors import ScaleGuardError

from ..guard import Guard

if TYPE_CHECKING:
    from scaleguard.measure.loop import Loop, Setting


class ScaleGuardHandler(Guard):
    """Measures an Engine's runs on every rank, and says why they do not scale.

        ScaleGuardHandler().attach(trainer)

    Attach it on every rank; only rank 0 writes. After the run, `.report` holds the diagnosis.
    """

    _engine_id: int | None = None  # of the engine being measured
    _left_out: frozenset[int] = frozenset()  # the ids of engines whose current run is not measured

    def attach(
        self,
        engine: Engine,
        model: torch.nn.Module | Sequence[torch.nn.Module] | None = None,
        optimizer: Any = None,
    ) -> "ScaleGuardHandler":
        """Measure each run of `engine` until `detach`, and return this handler.

        Args:
            engine: The trainer.
            model: The module or modules that its step calls, where ScaleGuard says it cannot find them.
            optimizer: One or several. Needed only for those that are no `torch.optim.Optimizer`.
        """
        if not isinstance(engine, Engine):
            raise ScaleGuardError(f"attach({engine!r}): needs an ignite.engine.Engine")
        models, optimizers = _several(model), _several(optimizer)
        if not all(isinstance(each, torch.nn.Module) for each in models):
            raise ScaleGuardError(f"model={model!r}: must be a torch.nn.Module, or a list of them")
        if not all(callable(getattr(each, "step", None)) for each in optimizers):
            raise ScaleGuardError(f"optimizer={optimizer!r}: must have a step method, or be a list of such")
        if self.is_attached(engine):
            self.detach(engine)
        self._run_starts(engine)
        engine.add_event_handler(Events.STARTED, self._run_starts)
        # Resuming after interrupt() fires no STARTED, and may fire no EPOCH_STARTED.
        engine.add_event_handler(Events.EPOCH_STARTED, self._begin, models, optimizers)
        self._add_midway(engine, models, optimizers)
        return self

    def detach(self, engine: Engine) -> None:
        """Remove the handler. A run that is being measured ends here, with its report."""
        if self._engine_id == id(engine):
            self._finish(failed=False)
            self._done()
        if self.is_attached(engine):
            engine.remove_event_handler(self._run_starts, Events.STARTED)
            engine.remove_event_handler(self._begin, Events.EPOCH_STARTED)
            engine.remove_event_handler(self._begin_midway, Events.ITERATION_STARTED)

    def is_attached(self, engine: Engine) -> bool:
        return engine.has_event_handler(self._begin, Events.EPOCH_STARTED)

    def _begin(self, engine: Engine, models: list[Any], optimizers: list[Any], midway: bool = False) -> None:
        # A run that could not be measured from its start is not measured in part.
        if self._session is not None or id(engine) in self._left_out:
            self._left_out |= {id(engine)} if id(engine) != self._engine_id else set()
            return
        events = None

        def describe() -> "Setting":
            from . import discovery
            from .events import EngineEvents

            nonlocal events
            events = EngineEvents(engine, self._finish, self._done)
            return discovery.describe(engine, models, optimizers, events.steps_done)

        def watch(loop: "Loop") -> None:
            assert events is not None
            self._engine_id = id(engine)
            # This handler has nothing to do during a run, and would cost every step a call.
            engine.remove_event_handler(self._begin_midway, Events.ITERATION_STARTED)
            loop.on_stop(lambda: self._add_midway(engine, models, optimizers))
            events.watch(loop)

        def log_dir() -> Path | None:
            from . import discovery

            return discovery.log_dir(engine)

        self._start(describe, watch, log_dir)
        if self._loop is None or events is None:
            self._left_out |= {id(engine)}
        elif midway:
            events.step_begins()

    def _begin_midway(self, engine: Engine, models: list[Any], optimizers: list[Any]) -> None:
        self._begin(engine, models, optimizers, midway=True)

    def _add_midway(self, engine: Engine, models: list[Any], optimizers: list[Any]) -> None:
        if not engine.has_event_handler(self._begin_midway, Events.ITERATION_STARTED):
            engine.add_event_handler(Events.ITERATION_STARTED, self._begin_midway, models, optimizers)

    def _run_starts(self, engine: Engine) -> None:
        self._left_out -= {id(engine)}
        self._look_out()


def attach_in_mid_step(engine: Engine) -> None:
    """Start measuring an engine that has just turned out to train, unless it is measured already."""
    owners = (
        getattr(handler, "__self__", None) for handler, *_ in engine._event_handlers[Events.EPOCH_STARTED]
    )
    if not any(isinstance(owner, ScaleGuardHandler) for owner in owners):
        ScaleGuardHandler().attach(engine)._begin_midway(engine, [], [])


def _several(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
