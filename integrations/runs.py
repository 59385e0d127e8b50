"""Logs the scalars to the W&B or MLflow run that is current when training begins."""

import importlib
import time
from typing import Any

from scaleguard import ScaleGuardError, Sink, Update

from .loggers import PREFIX, prefixed
from .pace import Backoff, ScalarFeed

SCALARS = {"growth": 1 / 30, "longest_s": 60.0}
WANDB_STEP = f"{PREFIX}trainer_step"


class WandbSink(Sink):
    """Logs to a W&B run without committing a row.

    A commit would advance W&B's step, and W&B drops what is logged at an earlier one. So the scalars join the
    next row that the program logs, and have the trainer's step as their own axis.
    """

    def __init__(self, run: Any = None) -> None:
        self._run = run or importlib.import_module("wandb").run
        self._scalars = ScalarFeed(Backoff(**SCALARS))
        self._has_axis = False

    def write(self, update: Update) -> None:
        if self._run is None:
            raise ScaleGuardError("there is no current run: call wandb.init() before training")
        with self._scalars.taking(update, time.monotonic()) as scalars:
            if not scalars or getattr(self._run, "_is_finished", False):
                return
            if not self._has_axis:
                self._run.define_metric(f"{PREFIX}*", step_metric=WANDB_STEP)
                self._has_axis = True
            self._run.log(prefixed(scalars) | {WANDB_STEP: update.trainer_step}, commit=False)

    def _closed_by(self) -> tuple[Any, tuple[str, ...]]:
        """The tracker, and the names of its methods that close it."""
        return self._run, ("finish", "_finish")  # The end of a `with` block calls only the second.


class MlflowSink(Sink):
    def __init__(self) -> None:
        # MLflow keeps the current run by thread, so only the training thread can ask for it.
        self._mlflow = mlflow = importlib.import_module("mlflow")
        self._run, self._address = mlflow.active_run(), mlflow.get_tracking_uri()
        self._scalars = ScalarFeed(Backoff(**SCALARS))

    def write(self, update: Update) -> None:
        if self._run is None:
            raise ScaleGuardError("there is no current run: call mlflow.start_run() before training")
        with self._scalars.taking(update, time.monotonic()) as scalars:
            metric, now_ms = self._mlflow.entities.Metric, round(1000 * time.time())
            metrics = [metric(*named, now_ms, update.trainer_step) for named in prefixed(scalars).items()]
            if metrics:  # MLflow's queue for asynchronous logging may have been flushed for the last time.
                client = self._mlflow.MlflowClient(self._address)
                client.log_batch(self._run.info.run_id, metrics, synchronous=True)
