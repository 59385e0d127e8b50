"""Watches the parts of Lightning's fit loop that no callback hook or profiler span covers."""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch.compiler import is_dynamo_compiling

from scaleguard.measure.meter import Meter, Setting
from scaleguard.measure.patches import Function, Wrap, timed_as
from scaleguard.records.phases import BACKWARD, CHECKPOINT, DATA, TO_DEVICE, VALIDATION

from .spans import timed_profile


def describe(trainer: Any) -> Setting:
    loader = trainer.train_dataloader
    while isinstance(loader, list | tuple | dict) and loader:  # several loaders: the first stands for all
        inner = next(iter(loader.values() if isinstance(loader, dict) else loader))
        if not hasattr(inner, "dataset"):
            break
        loader = inner
    return Setting(
        trainer="lightning",
        models=[trainer.strategy.model],
        loader=getattr(loader, "flattened", [loader])[0],
        iterator=lambda: trainer.fit_loop._combined_loader._iterator.iterators[0],
        optimizers=trainer.optimizers,
        device=trainer.strategy.root_device,
        world_size=trainer.num_nodes * trainer.num_devices,
        step_budget=trainer.max_steps if trainer.max_steps > 0 else None,
    )


def watch_trainer(trainer: Any, meter: Meter, finish: Callable[..., Any]) -> None:
    recorder, patches = meter.recorder, meter.patches
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop

    def wrap(owner: Any, name: str, make: Wrap, *phases: str) -> None:
        if not patches.wrap(owner if isinstance(owner, type) else type(owner), name, make):
            why = (
                f"this version of Lightning has no {getattr(owner, '__name__', type(owner).__name__)}.{name}"
            )
            meter.warn(f"measures less than it could: {why}", None)
            for phase in phases:
                meter.cannot_measure(phase, why)

    # A callback may train something else, with another Trainer of the same classes.
    loops = {id(loop) for loop in (fit_loop, epoch_loop, getattr(epoch_loop, "val_loop", None))}

    def before(action: Callable[[], None]) -> Wrap:
        def make(original: Function) -> Function:
            def call(loop: Any, *args: Any, **kwargs: Any) -> Any:
                if id(loop) in loops and recorder.thread == get_ident():
                    action()
                return original(loop, *args, **kwargs)

            return call

        return make

    def ending_on_error(original: Function) -> Function:
        # Under spawn and fork, on_exception runs only in the parent.
        def call(loop: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(loop, *args, **kwargs)
            except StopIteration:
                raise
            except BaseException:
                if loop is fit_loop:
                    finish(failed=True)
                raise

        return call

    def ending(original: Function) -> Function:
        # What other callbacks do at on_train_end is no part of the last step, wherever ours stands.
        def on_run_end(loop: Any, *args: Any, **kwargs: Any) -> Any:
            session = finish(failed=False, summary=False) if loop is fit_loop else None
            result = original(loop, *args, **kwargs)
            if session is not None:
                session.print_summary()  # once the progress bar has closed
            return result

        return on_run_end

    def transferring(original: Function) -> Function:
        timed = timed_as(recorder, TO_DEVICE)(original)

        def batch_to_device(strategy: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and recorder.between_batches and recorder.thread == get_ident():
                meter.batch_fetched(batch)
            return timed(strategy, batch, *args, **kwargs)

        return batch_to_device

    def batches_ran_out() -> None:
        recorder.out_of_batches = True

    def validation_begins() -> None:
        recorder.out_of_batches |= bool(trainer.is_last_batch)

    def both(outer: Wrap, inner: Wrap) -> Wrap:
        return lambda original: outer(inner(original))

    wrap(trainer.profiler, "profile", timed_profile(trainer, recorder), "forward", "callbacks")
    wrap(trainer.strategy, "batch_to_device", transferring, "to_device")
    wrap(trainer.strategy, "backward", timed_as(recorder, BACKWARD))
    wrap(fit_loop, "on_advance_start", both(ending_on_error, before(recorder.epoch_begins)))
    wrap(trainer, "save_checkpoint", timed_as(recorder, CHECKPOINT), "checkpoint")
    wrap(fit_loop, "advance", ending_on_error)
    wrap(fit_loop, "on_advance_end", both(ending_on_error, before(batches_ran_out)))
    wrap(fit_loop, "on_run_end", ending)
    wrap(fit_loop, "setup_data", timed_as(recorder, DATA))
    wrap(epoch_loop, "advance", before(recorder.fetch_begins))
    validating = both(before(validation_begins), timed_as(recorder, VALIDATION))
    wrap(getattr(epoch_loop, "val_loop", None), "run", validating, "validation")
    # The base class, since `dataloader_iter` steps fetch past their own fetcher's __next__.
    fetchers = type(getattr(fit_loop, "_data_fetcher", None)).__mro__
    fetcher = next((kind for kind in fetchers if kind.__name__ == "_DataFetcher"), fetchers[0])
    for name in ("__iter__", "__next__"):
        wrap(fetcher, name, timed_as(recorder, DATA), "data")
    for logger in trainer.loggers:
        for name in ("log_metrics", "save"):
            wrap(logger, name, timed_as(recorder, recorder.callback_slot(f"{type(logger).__name__}.{name}")))
