"""Turns a Trainer's methods into phases, and times each callback by name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from transformers import Trainer, TrainerCallback

from scaleguard.measure.core.passive import class_name, defining_class, module_name
from scaleguard.measure.loop import Function, Loop, Setting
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
        groups_by_length=getattr(args, "group_by_length", False) is True
        or getattr(args, "train_sampling_strategy", None) == "group_by_length",
        trainer_step=lambda: trainer.state.global_step,
        job_step=lambda: trainer.state.global_step,
    )


def watch_trainer(
    trainer: Any, loop: Loop, finish: Callable[..., Any], sinks: Mapping[int, LoggerSink]
) -> None:
    in_forward = loop.during(FORWARD)

    def own(
        action: Function, owner: Any, original: Function, caller: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs `action(original, *arguments)` in place of a method of the measured trainer."""
        if caller is not owner or loop.is_nested():
            return original(caller, *args, **kwargs)
        try:
            return (action if loop.is_measured() else as_it_is)(original, caller, *args, **kwargs)
        except BaseException:  # The Trainer has no event for an exception.
            finish(failed=True)
            raise

    def wrap(owner: Any, name: str, action: Function, *phases: str) -> None:
        loop.wrap(owner, name, partial(own, action, owner), *phases, always=True)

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

    def nested(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if args[0] is trainer:  # An exception that nothing here saw has ended the last run.
            finish(failed=True)
        with loop.nested_trainer():
            return original(*args, **kwargs)

    wrap(trainer, "get_batch_samples", fetch, "data")
    wrap(trainer, "training_step", step, "forward")
    wrap(trainer.callback_handler, "call_event", event)
    if hasattr(trainer, "_run_epoch"):
        wrap(trainer, "_run_epoch", as_it_is)
    else:  # Older versions run the epochs in a method that has begun already.
        wrap(trainer, "_maybe_log_save_evaluate", as_it_is)
        wrap(trainer.optimizer, "step", as_it_is)
    loop.wrap(trainer, "train", nested, always=True)
    # The base class's method is timed, since an override may do far more, as GRPO's generates its batch.
    loop.time_calls(Trainer, "_prepare_inputs", TO_DEVICE, "to_device")
    loop.time_calls(trainer.accelerator, "clip_grad_norm_", OPTIMIZER)
    loop.time_calls(trainer.model_wrapped, "zero_grad", OPTIMIZER)
    loop.time_calls(trainer, "evaluate", VALIDATION, "validation")
    loop.time_calls(trainer, "predict", VALIDATION)
    loop.time_calls(trainer, "_save_checkpoint", CHECKPOINT, "checkpoint")
    _watch_callbacks(trainer.callback_handler.callbacks, loop, sinks)


def _watch_callbacks(callbacks: list[Any], loop: Loop, sinks: Mapping[int, LoggerSink]) -> None:
    def with_scalars(original: Function, callback: Any, /, *args: Any, **kwargs: Any) -> Any:
        sink = sinks.get(id(callback))
        if sink is None or "logs" not in kwargs:
            return original(callback, *args, **kwargs)
        with loop.during(loop.callback(f"{class_name(callback)}.on_log")), sink.turn:
            kwargs["logs"] = sink.added_to(kwargs["logs"], args[1].global_step)
            return original(callback, *args, **kwargs)

    for callback in callbacks:
        if id(callback) in sinks:
            loop.wrap(callback, "on_log", with_scalars)
        if module_name(callback).startswith("scaleguard.") or class_name(callback) == "DefaultFlowCallback":
            continue
        for name in EVENTS:
            # Most events are the base class's empty ones, and are not worth timing.
            if defining_class(type(callback), name) not in (TrainerCallback, None):
                loop.time_calls(callback, name, loop.callback(f"{class_name(callback)}.{name}"))
