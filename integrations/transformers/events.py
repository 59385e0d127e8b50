"""Turns a Trainer's methods into phases, and times each callback by name."""

from collections.abc import Callable, Mapping
from typing import Any

from transformers import TrainerCallback

from scaleguard.measure.core.passive import class_name, defining_class, module_name
from scaleguard.measure.loop import Function, Loop, Setting, Wrap
from scaleguard.records.phases import CHECKPOINT, FORWARD, OPTIMIZER, OTHER, TO_DEVICE, VALIDATION

from ..loggers import LoggerSink

EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]


def describe(trainer: Any, loader: Any) -> Setting:
    args = trainer.args
    return Setting(
        trainer="transformers",
        models=[trainer.model_wrapped],
        loader=loader,
        optimizers=[getattr(trainer.optimizer, "optimizer", trainer.optimizer)],
        device=args.device,
        step_budget=args.max_steps if args.max_steps > 0 else None,
        batch_size=trainer._train_batch_size,
        trainer_step=lambda: trainer.state.global_step,
    )


def watch_trainer(
    trainer: Any, loop: Loop, finish: Callable[..., Any], sinks: Mapping[int, LoggerSink]
) -> None:
    in_forward = loop.during(FORWARD)

    def own(action: Callable[..., Any], owner: Any = trainer) -> Wrap:
        """Wraps a method, so that `action(original, *arguments)` runs in its place on the measured
        trainer."""

        def make(original: Function) -> Function:
            def call(caller: Any, /, *args: Any, **kwargs: Any) -> Any:
                if caller is not owner or loop.is_nested():
                    return original(caller, *args, **kwargs)
                try:
                    if not loop.is_measured():
                        return original(caller, *args, **kwargs)
                    return action(original, caller, *args, **kwargs)
                except BaseException:  # The Trainer has no event for an exception.
                    finish(failed=True)
                    raise

            return call

        return make

    def as_it_is(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    def fetch(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        loop.fetch_begins()  # The batches of a whole optimizer step come at once.
        batches = original(*args, **kwargs)
        loop.enter(OTHER)
        return batches

    def step(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        loop.step_begins(args[2] if len(args) > 2 else kwargs.get("inputs"))
        with in_forward:
            return original(*args, **kwargs)

    def event(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if args[1] == "on_epoch_begin":
            loop.epoch_begins()
        elif args[1] == "on_epoch_end":
            loop.epoch_ends()
        # What follows the run's summary, such as loading the best model, is no part of the last step.
        elif args[1] == "on_log" and "train_runtime" in kwargs.get("logs", ()):
            print_summary = finish(failed=False, summary=False)
            result = original(*args, **kwargs)
            print_summary()
            return result
        return original(*args, **kwargs)

    def nested(original: Function) -> Function:
        def train(*args: Any, **kwargs: Any) -> Any:
            if args[0] is trainer:  # An exception that nothing here saw has ended the last run.
                finish(failed=True)
            with loop.nested_trainer():
                return original(*args, **kwargs)

        return train

    loop.wrap(trainer, "get_batch_samples", own(fetch), "data")
    loop.wrap(trainer, "training_step", own(step), "forward")
    loop.wrap(trainer.callback_handler, "call_event", own(event, trainer.callback_handler))
    loop.wrap(
        trainer, "_run_epoch" if hasattr(trainer, "_run_epoch") else "_maybe_log_save_evaluate", own(as_it_is)
    )
    loop.wrap(trainer, "train", nested)
    loop.time_calls(trainer, "_prepare_inputs", TO_DEVICE, "to_device")
    loop.time_calls(trainer.accelerator, "clip_grad_norm_", OPTIMIZER)
    loop.time_calls(trainer.model_wrapped, "zero_grad", OPTIMIZER)
    loop.time_calls(trainer, "evaluate", VALIDATION, "validation")
    loop.time_calls(trainer, "predict", VALIDATION)
    loop.time_calls(trainer, "_save_checkpoint", CHECKPOINT, "checkpoint")
    _watch_callbacks(trainer.callback_handler.callbacks, loop, sinks)


def _watch_callbacks(callbacks: list[Any], loop: Loop, sinks: Mapping[int, LoggerSink]) -> None:
    def with_scalars(original: Function) -> Function:
        def on_log(callback: Any, /, *args: Any, **kwargs: Any) -> Any:
            sink = sinks.get(id(callback))
            if sink is None or not loop.is_measured() or "logs" not in kwargs:
                return original(callback, *args, **kwargs)
            with loop.during(loop.callback(f"{class_name(callback)}.on_log")), sink.turn:
                kwargs["logs"] = sink.added_to(kwargs["logs"], args[1].global_step)
                return original(callback, *args, **kwargs)

        return on_log

    for callback in callbacks:
        if id(callback) in sinks:
            loop.wrap(callback, "on_log", with_scalars)
        if module_name(callback).startswith("scaleguard.") or class_name(callback) == "DefaultFlowCallback":
            continue
        for name in EVENTS:
            # Most events are the base class's empty ones, and are not worth timing.
            if defining_class(type(callback), name) not in (TrainerCallback, None):
                loop.time_calls(callback, name, loop.callback(f"{class_name(callback)}.{name}"))
