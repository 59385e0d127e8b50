"""The callbacks behind a Trainer's `report_to`."""

from pathlib import Path
from typing import Any

from scaleguard.measure.core.passive import attribute, class_names
from scaleguard.paths import as_url, local_path

from ..loggers import LoggerSink, tracker_of

# The Trainer's callbacks for these file every name under `train/`, so their runs are logged to directly.
REACHED_DIRECTLY = ("wandb", "mlflow")


def logger_sinks(trainer: Any) -> dict[int, LoggerSink]:
    """A sink for each callback that logs to a tracker, by its id. Printing and user callbacks get none."""
    return {
        id(callback): _sink(trainer, callback)
        for callback in trainer.callback_handler.callbacks
        if any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__)
        and tracker_of(class_names(callback)) not in REACHED_DIRECTLY
    }


def _sink(trainer: Any, callback: Any) -> LoggerSink:
    def log(scalars: dict[str, float], step: int) -> None:
        callback.on_log(trainer.args, trainer.state, trainer.control, logs=scalars, model=trainer.model)

    return LoggerSink(tracker_of(class_names(callback)), log, trainer.state.logging_steps)


def log_dir(trainer: Any) -> Path | None:
    for callback in trainer.callback_handler.callbacks:
        folder = getattr(attribute(callback, "tb_writer"), "log_dir", None)
        if folder and not as_url(folder):
            return local_path(folder).absolute()
    return None
