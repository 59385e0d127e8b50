"""The handler that users attach."""

from collections.abc import Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events

from scaleguard.errors import ScaleGuardError

from ..guard import Guard


class ScaleGuardHandler(Guard):
    """Measures an Engine's runs on every rank, and says why they do not scale.

        ScaleGuardHandler().attach(trainer)

    Attach it on every rank; only rank 0 writes. After the run, `.report` holds the diagnosis.
    """

    _engine_id: int | None = None  # of the engine being measured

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
        # Resuming after interrupt() fires no STARTED, and may fire no EPOCH_STARTED.
        engine.add_event_handler(Events.EPOCH_STARTED, self._begin, models, optimizers)
        engine.add_event_handler(Events.ITERATION_STARTED, self._begin_midway, models, optimizers)
        return self

    def detach(self, engine: Engine) -> None:
        """Remove the handler. A run that is being measured ends here, with its report."""
        if self._engine_id == id(engine):
            self._finish(failed=False)
        if self.is_attached(engine):
            engine.remove_event_handler(self._begin, Events.EPOCH_STARTED)
            engine.remove_event_handler(self._begin_midway, Events.ITERATION_STARTED)

    def is_attached(self, engine: Engine) -> bool:
        return engine.has_event_handler(self._begin, Events.EPOCH_STARTED)

    def _begin(self, engine: Engine, models: list[Any], optimizers: list[Any]) -> None:
        if self._session is not None or self._stays_off():
            return
        from .discovery import describe, log_dir
        from .events import watch_engine

        def install(meter: Any) -> None:
            watch_engine(engine, meter, self._finish)
            # It has nothing to do during a run, and would cost every step a handler's call.
            trigger = Events.ITERATION_STARTED
            engine.remove_event_handler(self._begin_midway, trigger)
            meter.patches.on_undo(
                lambda: engine.add_event_handler(trigger, self._begin_midway, models, optimizers)
            )

        self._engine_id = id(engine)
        self._start(
            lambda: describe(engine, models, optimizers),
            install,
            lambda: log_dir(engine),
        )

    def _begin_midway(self, engine: Engine, models: list[Any], optimizers: list[Any]) -> None:
        if self._session is None:
            self._begin(engine, models, optimizers)
            if self._session is not None:
                self._session.meter.batch_begins(engine.state.batch)


def _several(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
