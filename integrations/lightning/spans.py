"""Turns the spans that Lightning gives its profiler into phases. The user's profiler still gets them all."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from scaleguard.measure.core.passive import attribute, class_attribute, class_name
from scaleguard.measure.loop import Function, Loop
from scaleguard.records.phases import DATA, FORWARD, OPTIMIZER, TO_DEVICE, VALIDATION

# By the name of the strategy's or the module's hook.
PHASE_OF_HOOK = {
    "training_step": FORWARD,
    "optimizer_step": OPTIMIZER,
    "optimizer_zero_grad": OPTIMIZER,
    "configure_gradient_clipping": OPTIMIZER,
    "lr_scheduler_step": OPTIMIZER,
    "on_before_batch_transfer": TO_DEVICE,
    "on_after_batch_transfer": TO_DEVICE,
    "train_dataloader": DATA,
    "validation_step": VALIDATION,
}
# By default these hooks do nothing, or only what is timed anyway.
ONLY_IF_OVERRIDDEN = {
    "optimizer_zero_grad",
    "configure_gradient_clipping",
    "on_before_batch_transfer",
    "on_after_batch_transfer",
}
# The user's code may open spans too, with a new name each time.
MAX_SPANS = 2048
# Unlike nullcontext, this runs no Python: `"".format` takes any arguments, and its result is false.
_NOTHING: Any = type("Nothing", (), {"__enter__": "".format, "__exit__": "".format})()


def timed_profile(trainer: Any, loop: Loop, original: Function) -> Function:
    """What runs in place of `Profiler.profile`."""
    profiler = trainer.profiler
    idle = class_name(profiler) == "PassThroughProfiler"
    spans: dict[str, AbstractContextManager[Any]] = {}
    untimed: set[tuple[str]] = set()  # the calls that neither we nor the profiler time, which most are

    def profile(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or owner is not profiler:
            return original(owner, *args, **kwargs)
        try:
            if args in untimed:
                return _NOTHING
        except TypeError:
            pass
        action = args[0] if args else kwargs.get("action_name")
        if type(action) is not str or not loop.is_measuring():
            return original(owner, *args, **kwargs)
        span = spans.get(action)
        if span is None:
            slot = _slot_for(action, trainer, loop)
            span = _NOTHING if slot is None else loop.during(slot)
            if len(spans) < MAX_SPANS:
                spans[action] = span
                untimed.update([(action,)] * (idle and slot is None))
        return span if idle else _both(original(owner, *args, **kwargs), span)

    loop.on_stop(untimed.clear)
    return profile


@contextmanager
def _both(theirs: AbstractContextManager[Any], ours: AbstractContextManager[Any]) -> Iterator[Any]:
    with theirs as value, ours:
        yield value


def _slot_for(action: str, trainer: Any, loop: Loop) -> int | None:
    """The slot for a profiler action, or None if it is not timed.

    Actions look like "[Callback]EarlyStopping{'monitor': 'loss'}.on_train_epoch_end".
    """
    subject, _, hook = action.rpartition(".")
    kind, _, key = subject.partition("]")
    if kind == "[Callback":
        # The key begins with the class's name, unless the callback has a `state_key` of its own making.
        name = key.partition("{")[0].rpartition(".")[2]
        owners = [callback for callback in trainer.callbacks if class_name(callback) == name]
        owners = owners or [callback for callback in trainer.callbacks if _has_own(callback, "state_key")]
    elif hook in PHASE_OF_HOOK and kind.startswith("["):
        owners = [trainer.lightning_module, trainer.datamodule]
        is_timed = hook not in ONLY_IF_OVERRIDDEN or any(_has_own(owner, hook) for owner in owners)
        return PHASE_OF_HOOK[hook] if is_timed else None
    elif kind in ("[LightningModule", "[LightningDataModule") and hook.startswith("on_"):
        owners = [trainer.lightning_module if kind == "[LightningModule" else trainer.datamodule]
    else:
        return None
    # Most hooks are the base class's empty ones, and are not worth timing.
    names = dict.fromkeys(class_name(owner) for owner in owners if _has_own(owner, hook))
    return loop.callback(f"{' or '.join(names)}.{hook}") if names else None


def _has_own(owner: Any, name: str) -> bool:
    """Whether the method or property `name` is neither Lightning's default nor ours."""
    found = attribute(owner, name)
    found = class_attribute(owner, name) if found is None else found
    function = found.fget if type(found) is property else found
    home = (function.__module__ or "") if type(function) is FunctionType else ""
    return found is not None and not (
        home.endswith(
            (".callbacks.callback", ".core.hooks", ".pytorch.core.module", "_lightning.core.module")
        )
        or home.startswith("scaleguard.")
    )
