"""Times a Trainer's loggers, and lets them carry ScaleGuard's scalars."""

from functools import partial
from typing import Any

from scaleguard.measure.core.passive import class_name, class_names
from scaleguard.measure.loop import Function, Loop

from ..loggers import LoggerSink, tracker_of
from ..runs import WandbSink
from .loops import trainer_step


def logger_sinks(trainer: Any) -> list[LoggerSink]:
    return [_sink(logger, trainer.log_every_n_steps) for logger in trainer.loggers]


def _sink(logger: Any, every: int) -> LoggerSink:
    def log(scalars: dict[str, float], step: int) -> None:
        logger.log_metrics(scalars, step)
        logger.save()

    sink = LoggerSink(tracker_of(class_names(logger)), log, every)
    if "WandbLogger" in class_names(logger):  # Each of its calls ends one of W&B's rows.
        sink.direct = lambda: WandbSink(logger.experiment)
    return sink


def watch_loggers(trainer: Any, loop: Loop, sinks: list[LoggerSink]) -> None:
    by_id = {id(logger): sink for logger, sink in zip(trainer.loggers, sinks, strict=True)}
    loop.on_stop(by_id.clear)
    inside: set[int] = set()  # A logger may call its parent's method, which is then wrapped too.

    def timed(name: str, original: Function, logger: Any, /, *args: Any, **kwargs: Any) -> Any:
        sink = by_id.get(id(logger))
        if sink is None or id(logger) in inside:
            return original(logger, *args, **kwargs)
        try:
            inside.add(id(logger))
            with loop.during(loop.callback(f"{class_name(logger)}.{name}")), sink.turn:
                # The Trainer passes `metrics` and `step` by keyword. In validation `step` is another count,
                # so nothing is added then.
                step = kwargs.get("step")
                if "metrics" in kwargs and type(step) is int and 0 <= trainer_step(trainer) - step <= 1:
                    kwargs["metrics"] = sink.added_to(kwargs["metrics"], step)
                return original(logger, *args, **kwargs)
        finally:
            inside.discard(id(logger))

    for logger in trainer.loggers:
        for name in ("log_metrics", "save"):
            loop.wrap(logger, name, partial(timed, name))
