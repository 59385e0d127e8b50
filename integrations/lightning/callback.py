"""The callback that users add."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from scaleguard.paths import as_url, local_path

from ..guard import Guard
from .bases import callback_bases, require_package_of

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = type("_Callback", callback_bases(), {})


class ScaleGuardCallback(Guard, _Callback):
    """Measures `Trainer.fit` on every rank, and says why it does not scale.

        trainer = Trainer(callbacks=[ScaleGuardCallback()])

    Its position among the callbacks does not matter. After the run, `.report` holds the diagnosis.
    """

    _automatic = False

    def _constructed(self) -> None:
        # The other Lightning package may have been imported since this class was made.
        if new := tuple(base for base in callback_bases() if not issubclass(_Callback, base)):
            _Callback.__bases__ += new

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        by_hand = (
            isinstance(other, ScaleGuardCallback) and not other._automatic for other in trainer.callbacks
        )
        if self._automatic and any(by_hand):
            return

        def setting() -> Any:
            from .loops import describe

            require_package_of(trainer)
            return describe(trainer)

        def install(meter: Any) -> None:
            from .loops import watch_trainer

            watch_trainer(trainer, meter, self._finish)

        self._start(setting, install, lambda: _log_dir(trainer))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._session is not None:
            self._session.meter.batch_begins(batch)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(failed=False)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(failed=True)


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
