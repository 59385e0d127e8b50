"""The interface between an adapter and the core. An adapter only translates its trainer's events into it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from ..records.phases import BEFORE_FORWARD, DATA, FORWARD, OTHER, VALIDATION
from .core import wrapping
from .core.compiler import hide_from_compiler
from .core.passive import defining_class
from .core.recorder import Recorder
from .core.tape import UNMARKED_VALIDATION, Entry
from .core.wrapping import Function

if TYPE_CHECKING:
    from .core.meter import Meter

__all__ = ["Function", "Loop", "Setting", "hide_from_compiler"]

NO_LOADER = (
    "the batches do not come straight from a DataLoader, so this time is in `other`. "
    "To have it apart, iterate over them with `guard.steps` under `scaleguard.watch`"
)


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What an adapter knows about its trainer's run when that begins."""

    trainer: str
    models: Sequence[torch.nn.Module]
    loader: Any = None
    iterator: Callable[[], Any] | None = None  # gives the loader's current iterator
    optimizers: Sequence[Any] = ()
    device: torch.device | None = None
    world_size: int | None = None  # as the trainer was configured
    step_budget: int | None = None
    batch_size: int | None = None  # of one rank, where the trainer was told it
    manual_optimization: bool = False  # The trainer then refuses to accumulate gradients.
    groups_by_length: bool = False  # The user has asked the trainer to batch by length.
    limits_batches: bool = False  # The user has asked for only a part of each epoch.
    # This gives the trainer's own count of steps done, at which trackers log. By default, batches are
    # counted.
    trainer_step: Callable[[], int] | None = None
    # This gives the trainer's count that its checkpoints keep. By default, the optimizer's is taken.
    job_step: Callable[[], int] | None = None
    updates_before: int = 0  # the updates that the program made before measuring began
    # Where the trainer has no events around forward, the core finds it from the model's call to backward.
    # This text then tells the user what to do if no model is seen.
    no_forward_events: str | None = None
    # A trainer with no event for the end of training sets this. It ends the run, so that another trainer can
    # start one. Time after the last step is then neither part of the run nor a hang.
    give_way: Callable[[], object] | None = None


class Loop:
    """A rank's training loop. Backward, the optimizer and all collectives are timed without the adapter.

    Events count only while `is_measured()`. None of these methods raises.
    """

    def __init__(self, meter: "Meter") -> None:
        self._meter, self._recorder, self._patches = meter, meter.recorder, meter.patches
        self._rank, self._tell, self._calls = meter.rank, meter.rank.tell, meter.model_calls
        # This begins a phase or a callback, and returns the slot that it ends.
        self.enter: Callable[[Entry], Entry] = meter.recorder.enter
        # This is `is_measured` for a caller that has asked `is_dynamo_compiling()` itself.
        self.is_measuring: Callable[[], bool] = meter.recorder.is_measuring
        self._slots_by_method: dict[tuple[int, str], dict[int, tuple[Any, int]]] = {}
        self.on_stop(self._slots_by_method.clear)
        # After this number of steps, the function runs in place of the next step. `scaleguard scale` uses it
        # to end a job.
        self.last_step: tuple[int, Callable[[], None]] = (-1, lambda: None)

    def is_measured(self) -> bool:
        """Whether this is the training thread, outside any nested trainer. A call is a sign of progress."""
        return not is_dynamo_compiling() and self._recorder.is_measuring()

    def is_nested(self) -> bool:
        return self._recorder.held is not None

    def epoch_begins(self, here: bool = True) -> None:
        """An epoch begins now, or with `here=False` it began at the latest fetch."""
        self._tell("fetch_begins")
        if self._calls:
            self._calls.look_away()
        self._recorder.epoch_begins(here)

    def epoch_ends(self) -> None:
        """The epoch has no more batches."""
        self._recorder.epoch_ends()
        self._tell("batches_run_out")
        self.step_ends()

    def fetch_begins(self, loading: bool = True) -> None:
        """The trainer moves on to its next batch.

        With `loading=False` it does other work before loading it.
        """
        rank, recorder = self._rank, self._recorder
        if not rank.is_quiet and recorder.thread is not None:
            rank.tell("fetch_begins")
        if rank.is_brief and self._calls:
            self._calls.look_away()
        recorder.fetch_begins(DATA if loading else None)

    def batch_fetched(self, batch: Any) -> None:
        """The batch has come and is still on the CPU.

        Only a trainer that then moves it needs to call this.
        """
        if not self._rank.is_quiet and self._recorder.between_batches:
            self._tell("batch_comes", batch)

    def step_begins(self, batch: Any) -> int:
        """A step begins with `batch`. The trainer must not have counted this step as done yet.

        Returns the slot to enter as the step function starts, where the trainer has no event for forward.
        """
        if self._recorder.steps == self.last_step[0]:
            self.last_step[1]()
        if self._rank.is_quiet and self._recorder.streak_goes_on():
            return self._calls.first_phase() if self._calls else BEFORE_FORWARD
        return self._meter.step_begins(batch)

    def find_steps(self, by_update: bool) -> None:
        """Begin a step without a batch, and have the core begin all later ones.

        A step is then a forward and a backward pass, or `by_update` all that leads to one update.
        """
        if not by_update:
            self._meter.facts.cannot_measure(NO_LOADER, "data", "to_device")
        self._meter.schedule.may_be_brief = False  # The instruments cut these steps.
        self._meter.rank.attend()
        self._meter.own_steps.start(self.step_begins, by_update)

    def step_takes_another_batch(self) -> None:
        """The step has skipped its batch or needs several, and a further one has come from its loader."""
        self._tell("step_takes_another_batch")

    def is_in_evaluation_mode(self) -> bool | None:
        """Whether the program has called `eval()` on the model that its steps call, once that is known."""
        calls = self._meter.model_calls
        return calls.is_in_evaluation_mode() if calls else None

    def was_validating(self) -> None:
        """Rebooks what looked like the start of the next step as validation, which is still going on."""
        self._recorder.no_step_began(VALIDATION)

    def has_called_model(self) -> bool:
        """Whether a forward pass has run that no backward pass has ended."""
        return self._recorder.current in (FORWARD, VALIDATION, UNMARKED_VALIDATION)

    def trainer_counts(self, samples: object) -> None:
        """The step has told its trainer how many samples it trains on."""
        self._meter.samples.trainer_counts(samples)

    def step_ends(self) -> None:
        """The step function has returned, and callbacks may follow."""
        if not self._rank.is_quiet:
            self._tell("step_returns")
        if self._rank.is_brief and self._calls:
            self._calls.look()

    @property
    def current(self) -> Entry:
        return self._recorder.current

    def in_callback(self) -> bool:
        return self._recorder.in_callback()

    def callback(self, name: str) -> int:
        """The slot for a callback, logger or handler. The slot for a phase is its number."""
        return self._recorder.callback_slot(name)

    def during(self, slot: int) -> AbstractContextManager[None]:
        """A context that books its time to `slot`, and that can be used again and again."""
        return (_Forward if slot == FORWARD else _Span)(self._recorder, slot)

    def nested_trainer(self) -> AbstractContextManager[None]:
        """A context for another training or evaluation loop, whose time stays in the current slot."""
        return self._recorder.holding() if self.is_measured() else nullcontext()

    def time_calls(self, owner: Any, name: str, slot: int, *phases: str) -> None:
        """Book the calls of a method to `slot`: those of one object, or of all if `owner` is a class."""
        kind = owner if isinstance(owner, type) else type(owner)
        slots = self._slots_by_method.setdefault((id(defining_class(kind, name)), name), {})
        is_wrapped = bool(slots)
        slots[0 if owner is kind else id(owner)] = owner, slot
        self.on_stop(slots.clear)
        recorder = self._recorder

        def timing(original: Function) -> Function:
            def timed(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling() or recorder.thread != get_ident() or not args:
                    return original(*args, **kwargs)
                known = slots.get(id(args[0])) or slots.get(0)
                if known is None:
                    return original(*args, **kwargs)
                previous = recorder.enter(known[1], True)
                try:
                    return original(*args, **kwargs)
                finally:
                    recorder.enter(previous)

            return timed

        if not is_wrapped:
            self._patches.replace(kind, name, timing, *phases)

    def wrap(self, owner: Any, name: str, around: Function, *phases: str, always: bool = False) -> bool:
        """Until the run ends, `around(original, *arguments)` runs in place of a method of `owner`'s class.

        It does so while `is_measured()`, or with `always` on every call. Where the method cannot be wrapped,
        the user is warned once, `phases` are reported as null, and the result is False.
        """
        kind = owner if owner is None or isinstance(owner, type) else type(owner)
        return self._patches.require(kind, name, around, *phases, when=wrapping.always if always else None)

    def replace(self, owner: Any, name: str, make: Callable[[Function], Function], *phases: str) -> bool:
        """Like `wrap`, for a method that each step calls many times. `make(original)` takes its place.

        That function must only call the original while `is_dynamo_compiling()`, and after the run has ended.
        """
        return self._patches.replace(owner if isinstance(owner, type) else type(owner), name, make, *phases)

    def on_stop(self, action: Callable[[], object]) -> None:
        """Have `action` run when the run ends, however it does. It must be harmless to run twice."""
        self._patches.on_undo(action)


class _Span:
    __slots__ = ("_previous", "_recorder", "_slot")

    def __init__(self, recorder: Recorder, slot: int) -> None:
        self._recorder, self._slot = recorder, slot
        self._previous: list[Entry] = []

    def __enter__(self) -> None:
        self._previous.append(self._recorder.enter(self._slot, True))

    def __exit__(self, *_: object) -> None:
        self._recorder.enter(self._previous.pop())


class _Forward(_Span):
    __slots__ = ()

    def __enter__(self) -> None:
        previous = self._recorder.forward_begins(inner=True)
        self._previous.append(OTHER if previous == BEFORE_FORWARD else previous)
