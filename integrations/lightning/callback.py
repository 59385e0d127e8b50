"""The callback that users add."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from scaleguard.paths import as_url, local_path

from ..guard import Guard
from .bases import callback_bases, require_package_of

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback

    from scaleguard.measure.loop import Loop, Setting
else:
    _Callback = type("_Callback", callback_bases(), {})


class ScaleGuardCallback(Guard, _Callback):
    """Measures `Trainer.fit` on every rank, and says why it does not scale.

        trainer = Trainer(callbacks=[ScaleGuardCallback()])

    Its position among the callbacks does not matter. After the run, `.report` holds the diagnosis.
    """

    _automatic = False
    _trainer_id = 0  # of the trainer being measured

    def _constructed(self) -> None:
        # The other Lightning package may have been imported since this class was made.
        if new := tuple(base for base in callback_bases() if not issubclass(_Callback, base)):
            _Callback.__bases__ += new

    def on_train_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        by_hand = (
            isinstance(other, ScaleGuardCallback) and not other._automatic for other in trainer.callbacks
        )
        if self._automatic and any(by_hand):
            return

        def describe() -> "Setting":
            from . import loops

            require_package_of(trainer)
            return loops.describe(trainer)

        def watch(loop: "Loop") -> None:
            from . import loops

            self._trainer_id = id(trainer)
            loops.watch_trainer(trainer, loop, self._finish)

        self._start(describe, watch, lambda: _log_dir(trainer))

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        if (loop := self._loop) and loop.is_measured():
            loop.step_begins(batch)

    def on_train_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._measures(trainer):
            self._finish(failed=False)

    def on_exception(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._measures(trainer):
            self._finish(failed=True)

    def _measures(self, trainer: Any) -> bool:
        """The same callback may also be given to a trainer in another thread, or to one inside this one."""
        return self._loop is not None and id(trainer) == self._trainer_id and not self._loop.is_nested()


def automatic_callbacks(present: list[object]) -> list[ScaleGuardCallback]:
    """None beside a callback that the user passed; else one that steps aside if the user adds one later."""
    if any(isinstance(callback, ScaleGuardCallback) for callback in present):
        return []
    callback = ScaleGuardCallback()
    callback._automatic = True
    return [callback]


def _log_dir(trainer: Any) -> Path | None:
    """From the loggers themselves: reading `trainer.log_dir` is a collective."""
    for logger in sorted(trainer.loggers, key=lambda logger: "TensorBoard" not in type(logger).__name__):
        folder = getattr(logger, "log_dir", None)
        if isinstance(folder, str | Path) and not as_url(folder):
            return local_path(folder).absolute()
    return None
