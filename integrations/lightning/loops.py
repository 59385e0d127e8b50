"""Watches the parts of Lightning's fit loop that no callback hook or profiler span covers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling

from scaleguard.measure.core.passive import attribute, class_name, is_a, items
from scaleguard.measure.loop import Function, Loop, Setting
from scaleguard.records.phases import BACKWARD, CHECKPOINT, DATA, TO_DEVICE, VALIDATION

from .spans import timed_profile


def trainer_step(trainer: Any) -> int:
    """The step at which Lightning's loggers log.

    It equals `global_step` unless there are several optimizers.
    """
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", None) or trainer.global_step)


def describe(trainer: Any) -> Setting:
    return Setting(
        trainer="lightning",
        models=[trainer.strategy.model],
        loader=_first_loader(trainer.train_dataloader),
        iterator=lambda: trainer.fit_loop._combined_loader._iterator.iterators[0],
        optimizers=trainer.optimizers,
        device=trainer.strategy.root_device,
        world_size=trainer.num_nodes * trainer.num_devices,
        step_budget=trainer.max_steps if trainer.max_steps > 0 else None,
        manual_optimization=not trainer.lightning_module.automatic_optimization,
        limits_batches=trainer.limit_train_batches != 1.0 or type(trainer.limit_train_batches) is int,
        trainer_step=lambda: trainer_step(trainer),
        job_step=lambda: trainer.global_step,
    )


def watch_trainer(trainer: Any, loop: Loop, finish: Callable[..., Callable[[], None]]) -> None:
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop
    validation_loop = getattr(epoch_loop, "val_loop", None)
    validating, to_device = loop.during(VALIDATION), loop.during(TO_DEVICE)

    def fit_event(
        action: Callable[[], None], original: Function, owner: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs `action`, then the method.

        It ends the run on an exception, since under spawn and fork `on_exception` runs only in the parent.
        """
        if owner is not fit_loop or loop.is_nested():
            return original(owner, *args, **kwargs)
        try:
            if loop.is_measured():
                action()
            return original(owner, *args, **kwargs)
        except StopIteration:
            raise
        except BaseException:
            finish(failed=True)
            raise

    def ending(original: Function, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Other callbacks' on_train_end is no part of the last step, whatever the order of the callbacks.
        if owner is not fit_loop or loop.is_nested():
            return original(owner, *args, **kwargs)
        print_summary = finish(failed=False, summary=False)
        result = original(owner, *args, **kwargs)
        print_summary()  # The progress bar has closed by now.
        return result

    def nested(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        # The measured fit began before this wrapper, so any call of it is a fit inside that one.
        with loop.nested_trainer():
            return original(*args, **kwargs)

    def advancing(original: Function) -> Function:
        def advance(*args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and args and args[0] is epoch_loop and loop.is_measuring():
                loop.fetch_begins(loading=False)
            return original(*args, **kwargs)

        return advance

    def transferring(original: Function) -> Function:
        def transfer(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not loop.is_measuring():
                return original(*args, **kwargs)
            loop.batch_fetched(args[1] if len(args) > 1 else kwargs.get("batch"))
            with to_device:
                return original(*args, **kwargs)

        return transfer

    def validation(original: Function, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if owner is validation_loop and trainer.is_last_batch:
            loop.epoch_ends()
        with validating:
            return original(owner, *args, **kwargs)

    def logged_size(
        original: Function, results: Any, value: Any, size: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if size is not None and results is epoch_loop._results:
            loop.trainer_counts(size)
        return original(results, value, size, *args, **kwargs)

    loop.wrap(getattr(epoch_loop, "_results", None), "_extract_batch_size", logged_size)
    loop.replace(trainer.profiler, "profile", partial(timed_profile, trainer, loop), "forward", "callbacks")
    loop.replace(trainer.strategy, "batch_to_device", transferring, "to_device")
    loop.time_calls(trainer.strategy, "backward", BACKWARD)
    loop.time_calls(trainer, "save_checkpoint", CHECKPOINT, "checkpoint")
    loop.wrap(trainer, "fit", nested)
    loop.wrap(fit_loop, "run", nested)
    loop.wrap(fit_loop, "on_advance_start", partial(fit_event, loop.epoch_begins), always=True)
    loop.wrap(fit_loop, "advance", partial(fit_event, lambda: None), always=True)
    loop.wrap(fit_loop, "on_advance_end", partial(fit_event, loop.epoch_ends), always=True)
    loop.wrap(fit_loop, "on_run_end", ending, always=True)
    loop.time_calls(fit_loop, "setup_data", DATA)
    loop.replace(epoch_loop, "advance", advancing)
    loop.wrap(validation_loop, "run", validation, "validation")
    # A `dataloader_iter` step bypasses its own fetcher's __next__, but not the base class's.
    fetchers = type(getattr(fit_loop, "_data_fetcher", None)).__mro__
    fetcher = next((kind for kind in fetchers if kind.__name__ == "_DataFetcher"), fetchers[0])
    for name in ("__iter__", "__next__"):
        loop.time_calls(fetcher, name, DATA, "data")


def _first_loader(loaders: Any) -> Any:
    """The first of several loaders, which is taken to represent them all."""
    while is_a(loaders, list, tuple, dict) and (first := items(loaders, 1)):
        if attribute(first[0], "dataset") is None:
            break
        loaders = first[0]
    return loaders.flattened[0] if class_name(loaders) == "CombinedLoader" else loaders
