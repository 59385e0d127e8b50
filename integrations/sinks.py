"""Turns the `sinks` option into sinks."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scaleguard.errors import ScaleGuardError

from .versions import installed

if TYPE_CHECKING:
    from scaleguard.present.update import Sink


def require_installed(sinks: tuple[Any, ...] | None) -> None:
    for name in sinks or ():
        if isinstance(name, str) and not installed(name):
            raise ScaleGuardError(f"sinks={name!r} needs {name}: pip install 'scaleguard[{name}]'")


def make_sinks(chosen: tuple[Any, ...] | None, log_dir: Path | None) -> "list[Sink]":
    """`log_dir` is where the trainer keeps its own logs, if anywhere."""
    if chosen is None:
        chosen = ("clearml",) * _has_clearml_task() + ("tensorboard",) * installed("tensorboard")
    sinks: list[Any] = []
    for sink in chosen:
        if sink == "tensorboard":
            from .tensorboard import TensorBoardSink

            sink = TensorBoardSink(log_dir)
        elif sink == "clearml":
            from .clearml import ClearMLSink

            sink = ClearMLSink()
        sinks.append(sink)
    return sinks


def _has_clearml_task() -> bool:
    # ClearML leaves "pid:task id" to its children, and a spawned rank may not have imported it.
    if os.environ.get("CLEARML_PROC_MASTER_ID", "").partition(":")[2] and installed("clearml"):
        return True
    task = getattr(sys.modules.get("clearml"), "Task", None)
    return task is not None and task.current_task() is not None
