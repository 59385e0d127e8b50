"""Turns the `sinks` option into sinks."""

import os
import sys
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scaleguard.errors import ScaleGuardError

from .clearml import ClearMLSink
from .versions import installed

if TYPE_CHECKING:
    from scaleguard.live.options import Options
    from scaleguard.measure.loop import Function, Loop
    from scaleguard.present.update import Sink

    from .loggers import LoggerSink

# By the name of each tracker's sink, which is also that of its package: what to install.
REQUIREMENTS = {
    "tensorboard": "'scaleguard[tensorboard]'",
    "clearml": "'scaleguard[clearml]'",
    "wandb": "wandb",
    "mlflow": "mlflow",
}


def require_installed(options: "Options") -> None:
    if options.prometheus and not installed("prometheus_client"):
        raise ScaleGuardError(
            "the option `prometheus` needs its client: pip install 'scaleguard[prometheus]'"
        )
    for name in options.sinks or ():
        if isinstance(name, str) and name in REQUIREMENTS and not installed(name):
            raise ScaleGuardError(f"sinks={name!r} needs {name}: pip install {REQUIREMENTS[name]}")


def make_sinks(
    chosen: tuple[Any, ...] | None, log_dir: Path | None, loggers: "Sequence[LoggerSink]" = ()
) -> "list[Sink]":
    """The sinks that `chosen` names, or by default those in use.

    `log_dir` is where the trainer keeps its own logs, if anywhere, and `loggers` are its loggers.
    """
    if chosen is None:
        chosen = _those_in_use({logger.tracker for logger in loggers})
    sinks: list[Any] = []
    for sink in chosen:
        if sink == "loggers":  # One whose tracker has a sink of its own would log everything twice.
            sinks += [one.direct() if one.direct else one for one in loggers if one.tracker not in chosen]
        else:
            sinks.append(_named(sink, log_dir) if isinstance(sink, str) else sink)
    return sinks


def prometheus_sinks(options: "Options") -> "list[Sink]":
    if options.prometheus is None:
        return []
    from scaleguard.measure.facts.program import command_checksum, script_name

    from .prometheus.sink import PrometheusSink

    # This is the same for all attempts of a job, so that each replaces the series of the one before.
    job = str(options.output_dir), script_name(), options.name, command_checksum(sys.argv[1:])
    return [PrometheusSink(options.prometheus, f"{zlib.crc32(ascii(job).encode()):08x}")]


def before_closing(sinks: Sequence[Any], loop: "Loop", action: Callable[[], None]) -> None:
    """Run `action` before the training thread closes the tracker of one of `sinks`."""

    def close(tracker: object, original: "Function", closed: object, /, *args: Any, **kwargs: Any) -> Any:
        if closed is tracker:
            action()
        return original(closed, *args, **kwargs)

    for sink in sinks:
        tracker, methods = sink._closed_by() if hasattr(sink, "_closed_by") else (None, ())
        for name in methods:
            if hasattr(tracker, name):
                loop.wrap(tracker, name, partial(close, tracker))


def _named(name: str, log_dir: Path | None) -> Any:
    if name == "tensorboard":
        from .tensorboard import TensorBoardSink

        return TensorBoardSink(log_dir)
    if name == "clearml":
        return ClearMLSink()
    from .runs import MlflowSink, WandbSink

    return WandbSink() if name == "wandb" else MlflowSink()


def _those_in_use(trainers_own: set[str | None]) -> tuple[str, ...]:
    wandb, mlflow = sys.modules.get("wandb"), sys.modules.get("mlflow")
    in_use = {
        "clearml": _has_clearml_task(),
        "tensorboard": installed("tensorboard"),
        "wandb": getattr(wandb, "run", None) is not None and "wandb" not in trainers_own,
        "mlflow": "mlflow" not in trainers_own and getattr(mlflow, "active_run", lambda: None)() is not None,
        "loggers": True,
    }
    return tuple(name for name, used in in_use.items() if used)


def _has_clearml_task() -> bool:
    # ClearML leaves "pid:task id" to its children, and a spawned rank may not have imported it.
    if os.environ.get("CLEARML_PROC_MASTER_ID", "").partition(":")[2] and installed("clearml"):
        return True
    task = getattr(sys.modules.get("clearml"), "Task", None)
    return task is not None and task.current_task() is not None
