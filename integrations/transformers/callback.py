"""The callback that users add."""

import sys
import traceback
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

from ..guard import Guard

if TYPE_CHECKING:
    from scaleguard.measure.loop import Loop, Setting


class ScaleGuardCallback(Guard, TrainerCallback):  # type: ignore[misc]
    """Measures `Trainer.train` on every rank, and says why it does not scale.

        trainer = Trainer(..., callbacks=[ScaleGuardCallback()])

    A step is one batch, also under accumulation. After the run, `.report` holds the diagnosis.
    """

    _trainer_id = 0  # of the trainer being measured

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        sinks: dict[int, Any] = {}
        if id(trainer) == self._trainer_id:  # An exception has ended the last run, where no event says so.
            self._finish(failed=True)

        def describe() -> "Setting":
            from . import events, loggers

            sinks.update(loggers.logger_sinks(trainer))
            return events.describe(trainer, kwargs.get("train_dataloader"))

        def watch(loop: "Loop") -> None:
            from . import events

            self._trainer_id = id(trainer)
            events.watch_trainer(trainer, loop, self._finish, sinks)

        def log_dir() -> Any:
            from . import loggers

            return loggers.log_dir(trainer)

        self._start(describe, watch, log_dir, lambda: [*sinks.values()])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop and not self._loop.is_nested() and id(_calling_trainer()) == self._trainer_id:
            self._finish(failed=False)
        self._done(at_once=False)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop is None:  # `evaluate` and `predict` have no event for their start.
            self._look_out()
            self._done(at_once=False)


def add_unless_present(trainer: Any) -> None:
    if not any(isinstance(callback, ScaleGuardCallback) for callback in trainer.callback_handler.callbacks):
        trainer.add_callback(ScaleGuardCallback())


def _calling_trainer() -> Any:
    """The Trainer on the call stack. A callback is given the Trainer's parts, but not the Trainer."""
    kind = sys.modules["transformers.trainer"].Trainer
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((owner for owner in owners if isinstance(owner, kind)), None)
