"""Turns the spans that Lightning gives its profiler into phases. The user's profiler still gets them all."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from threading import RLock, get_ident
from typing import Any

from torch.compiler import is_dynamo_compiling

from scaleguard.measure.patches import Function, Wrap
from scaleguard.measure.recorder import Recorder
from scaleguard.measure.tape import Entry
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
# The user's code may open spans too, with a new name each time.
MAX_SPANS = 2048


class _Span:
    __slots__ = ("_previous", "_recorder", "_slot")

    def __init__(self, recorder: Recorder, slot: int) -> None:
        self._recorder, self._slot = recorder, slot
        self._previous: list[Entry] = []

    def __enter__(self) -> None:
        self._previous.append(self._recorder.enter(self._slot, True))

    def __exit__(self, *_: object) -> None:
        self._recorder.enter(self._previous.pop())


def timed_profile(trainer: Any, recorder: Recorder) -> Wrap:
    """Wraps `Profiler.profile`."""
    profiler = trainer.profiler
    idle = type(profiler).__name__ == "PassThroughProfiler"
    spans: dict[str, AbstractContextManager[Any]] = {}
    nothing = RLock()  # a context that does nothing on one thread and, unlike nullcontext, runs no Python

    def make(original: Function) -> Function:
        def profile(owner: Any, action_name: str) -> Any:
            if is_dynamo_compiling() or owner is not profiler or recorder.thread != get_ident():
                return original(owner, action_name)
            span = spans.get(action_name)
            if span is None:
                try:
                    slot = _slot_for(action_name, trainer, recorder)
                except Exception:  # a span of the user's that only looks like Lightning's
                    slot = None
                span = nothing if slot is None else _Span(recorder, slot)
                if len(spans) < MAX_SPANS:
                    spans[action_name] = span
            return span if idle else _both(original(owner, action_name), span)

        return profile

    return make


@contextmanager
def _both(theirs: AbstractContextManager[Any], ours: AbstractContextManager[Any]) -> Iterator[Any]:
    with theirs as value, ours:
        yield value


def _slot_for(action: str, trainer: Any, recorder: Recorder) -> int | None:
    """Actions look like "[Callback]EarlyStopping{'monitor': 'loss'}.on_train_epoch_end"."""
    subject, _, hook = action.rpartition(".")
    kind, _, key = subject.partition("]")
    if kind == "[Callback":
        owner = next(callback for callback in trainer.callbacks if callback.state_key == key)
    elif hook in PHASE_OF_HOOK and kind.startswith("["):
        return PHASE_OF_HOOK[hook]
    elif kind in ("[LightningModule", "[LightningDataModule") and hook.startswith("on_"):
        owner = trainer.lightning_module if kind == "[LightningModule" else trainer.datamodule
    else:
        return None
    # Most hooks are the base class's empty ones, and not worth two marks.
    home = getattr(getattr(owner, hook), "__module__", None) or ""
    if home.endswith((".callbacks.callback", ".core.hooks")) or home.startswith("scaleguard."):
        return None
    return recorder.callback_slot(f"{type(owner).__name__}.{hook}")
