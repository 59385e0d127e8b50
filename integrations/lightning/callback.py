"""The callback that users add."""

import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scaleguard.live.lookout import LOOKOUT
from scaleguard.live.options import switched
from scaleguard.paths import as_url, local_path

from ..guard import Guard
from .bases import PACKAGES, callback_bases, require_package_of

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

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._look_out()
        # Lightning starts the training loader's workers before training does.
        if stage == "fit" and switched() is not False and LOOKOUT.training is None:
            from scaleguard.measure.stacks.worker_stacks import WORKER_STACKS

            WORKER_STACKS.install()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        later = [
            *itertools.takewhile(lambda other: other is not self, reversed(trainer.callbacks)),
            pl_module,
        ]
        homes = (getattr(other.teardown, "__module__", None) or "" for other in later)
        self._leave(at_once=all(home.startswith((*PACKAGES, "scaleguard.")) for home in homes))

    def on_train_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        by_hand = (
            isinstance(other, ScaleGuardCallback) and not other._automatic for other in trainer.callbacks
        )
        if self._automatic and any(by_hand):
            return

        sinks: list[Any] = []

        def describe() -> "Setting":
            from . import loggers, loops

            require_package_of(trainer)
            sinks.extend(loggers.logger_sinks(trainer))
            return loops.describe(trainer)

        def watch(loop: "Loop") -> None:
            from . import loggers, loops

            self._trainer_id = id(trainer)
            loops.watch_trainer(trainer, loop, self._finish)
            loggers.watch_loggers(trainer, loop, sinks)

        self._start(describe, watch, lambda: _log_dir(trainer), lambda: sinks)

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
        self._leave(at_once=True)

    def _leave(self, at_once: bool) -> None:
        stacks = sys.modules.get("scaleguard.measure.stacks.worker_stacks")
        if stacks and LOOKOUT.training is None:
            stacks.WORKER_STACKS.remove()
        self._done(at_once)

    def _measures(self, trainer: Any) -> bool:
        """Whether `trainer` is the measured one.

        The callback may also be in another thread's, or a nested one.
        """
        return self._loop is not None and id(trainer) == self._trainer_id and not self._loop.is_nested()


def automatic_callbacks(present: list[object]) -> list[ScaleGuardCallback]:
    """A callback, unless the user passed one. It disables itself if the user adds one later."""
    if any(isinstance(callback, ScaleGuardCallback) for callback in present):
        return []
    callback = ScaleGuardCallback()
    callback._automatic = True
    return [callback]


def _log_dir(trainer: Any) -> Path | None:
    """The folder of the trainer's logs. It comes from the loggers, as `trainer.log_dir` is a collective."""
    for logger in sorted(trainer.loggers, key=lambda logger: "TensorBoard" not in type(logger).__name__):
        folder = getattr(logger, "log_dir", None)
        if isinstance(folder, str | Path) and not as_url(folder):
            return local_path(folder).absolute()
    return None
