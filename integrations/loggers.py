"""Logs the scalars through a logger that the trainer already has."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from scaleguard import Sink, Update

PREFIX = "scaleguard/"
# These have sinks of their own. A logger for one of them has its name in the name of its class.
TRACKERS = ("tensorboard", "clearml", "wandb", "mlflow")
# Each call of these loggers sets or advances the one step that the user's own rows are filed under.
KEEP_ONE_STEP = ("comet", "dvclive", "swanlab", "trackio", "wandb")


def prefixed(scalars: Mapping[str, float]) -> dict[str, float]:
    return {PREFIX + name: value for name, value in scalars.items()}


def tracker_of(class_names: list[str]) -> str | None:
    known = (*TRACKERS, *KEEP_ONE_STEP)
    return next((tracker for name in class_names for tracker in known if tracker in name.lower()), None)


class LoggerSink(Sink):
    """Adds the scalars to what the trainer logs anyway, so a slow logger is called no more often than before.

    The sink calls the logger itself only at the end of the run, and while the trainer logs nothing at all. It
    never calls a logger whose step the call would advance.
    """

    def __init__(self, tracker: str | None, log: Callable[[dict[str, float], int], None], every: int) -> None:
        """`log` calls the logger. A trainer that logs at all does so once in `every` of its steps."""
        self.tracker = tracker
        # makes a sink that logs to the tracker directly, to use instead
        self.direct: Callable[[], Sink] | None = None
        self.turn = threading.RLock()  # Loggers are not thread-safe, so whoever calls one holds this.
        self._log, self._every = log, every
        self._waiting: tuple[dict[str, float], Update] | None = None
        self._logged: Update | None = None
        self._trainer_logs = False
        self._last_step = -1

    def added_to(self, metrics: Mapping[str, Any], step: int) -> Mapping[str, Any]:
        """`metrics` and any scalars that wait. The training thread calls this, and holds `turn`."""
        self._trainer_logs, self._last_step = True, max(step, self._last_step)
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return metrics
        scalars, self._logged = waiting
        return {**metrics, **scalars}

    def write(self, update: Update) -> None:
        since = self._logged
        if not (scalars := prefixed(update.scalars_since(since))):
            return
        step = update.trainer_step
        with self.turn:
            if since is not self._logged and not update.final:
                return
            quiet_for = step - max(update.run.first_trainer_step, self._last_step)
            is_needed = update.final or (not self._trainer_logs and quiet_for > self._every)
            if is_needed and self.tracker not in KEEP_ONE_STEP:
                self._log(scalars, max(step, self._last_step))
                self._waiting, self._logged = None, replace(update)
                self._last_step = max(step, self._last_step)
            else:
                self._waiting = scalars, replace(update)

    def close(self) -> None:
        self._waiting = self._logged = None
