"""ScaleGuard for a training loop that you write yourself, in plain torch, Fabric or Accelerate."""

import contextlib
import difflib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from scaleguard.errors import ScaleGuardError
from scaleguard.live.faults import Faults
from scaleguard.records.phases import OTHER, OWN, PHASES

from .guard import TRAINS_ON, Guard
from .versions import require

if TYPE_CHECKING:
    import torch

    from scaleguard.measure.loop import Loop, Setting

T = TypeVar("T")
_OWN_PHASES = {PHASES[phase]: phase for phase in OWN}


def watch(model: "torch.nn.Module | Sequence[torch.nn.Module] | None" = None, **options: Any) -> "Watch":
    """Measure a training loop on every rank, and say why it does not scale.

        with scaleguard.watch(model) as guard:
            for epoch in range(epochs):
                for batch in guard.steps(loader):
                    ...
                with guard.phase("validation"):
                    ...

    Args:
        model: The module or modules that a step calls. By default, the first one that has weights to train.
        options: The same as those of the callback and the handler.
    """
    module = require("torch").nn.Module
    models = [] if model is None else list(model) if isinstance(model, list | tuple) else [model]
    if not all(isinstance(each, module) for each in models):
        raise ScaleGuardError(f"watch({model!r}): needs a torch.nn.Module, or a list of them")
    guard = Watch(**options)
    guard._models = models
    return guard


class Watch(Guard):
    """What `watch` gives. Its run lasts from the first batch to the end of the `with` block."""

    _models: Sequence[Any] = ()

    def _constructed(self) -> None:
        self._faults = Faults()
        self._entered = self._tried = self._has_lost_its_tracker = False
        self._phases_open = 0
        self._iterator: weakref.ref[Any] | None = None

    def __enter__(self) -> "Watch":
        self._entered, self._tried, self._has_lost_its_tracker = True, False, False
        self._look_out()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            ended_well = error is None or (isinstance(error, SystemExit) and not error.code)
            if not self._tried and ended_well:
                self._faults.warn("saw no step: iterate over guard.steps(loader), not over the loader itself")
            self._finish(failed=not ended_well)
        finally:
            self._entered = False
            self._finish(failed=True)  # This has nothing to do unless a signal has landed above.
            self._done()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_iterator": None}

    def steps(self, loader: Iterable[T]) -> "Steps[T]":
        """The loader's batches, each of which begins a step. Every pass over them is an epoch."""
        if not self._entered:
            raise ScaleGuardError("steps() works only inside `with scaleguard.watch(model) as guard:`")
        return Steps(self, loader)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Book the block's time to a phase, such as "validation" or "checkpoint".

        Any other name, such as "logging", counts as a callback of that name.
        """
        measured = self._measured()
        self._phases_open += 1
        try:
            with measured.during(self._slot(measured, str(name))) if measured else contextlib.nullcontext():
                yield
        finally:
            self._phases_open -= 1

    def _tracker_closes(self) -> None:
        from scaleguard.live.endings import is_failing

        self._has_lost_its_tracker = True
        self._finish(failed=is_failing())

    def _measured(self) -> "Loop | None":
        return self._loop if self._loop and self._loop.is_measured() else None

    def _slot(self, loop: "Loop", name: str) -> int:
        if name in _OWN_PHASES:
            return _OWN_PHASES[name]
        if close := difflib.get_close_matches(name.lower(), PHASES, 1, 0.8):
            why = (
                "collectives are timed by themselves"
                if close[0] not in _OWN_PHASES
                else f"the phase is {close[0]!r}"
            )
            self._faults.warn(f"counts phase({name!r}) as a callback: {why}")
        return loop.callback(name)

    def _epoch_begins(self, loader: Any) -> bool:
        """Begins an epoch, and returns whether the batches of this pass are training steps."""

        def describe() -> "Setting":
            from scaleguard.measure.loop import Setting

            return Setting(
                trainer="torch",
                models=self._models,
                loader=loader,
                iterator=lambda: self._iterator and self._iterator(),
                no_forward_events='call the module itself, or put forward in `with guard.phase("forward"):`',
            )

        if self._phases_open:
            return False
        if self._has_lost_its_tracker:
            self._faults.warn(TRAINS_ON)
        if self._entered and not self._tried:
            self._tried = True
            self._start(describe, lambda _: None, tracker_closes=self._tracker_closes)
        if loop := self._measured():
            loop.enter(OTHER)
            loop.epoch_begins()
            loop.fetch_begins()
        return True


class Steps(Generic[T]):
    """Stands in for a loader in a `for` loop, in `enumerate` and in a progress bar."""

    def __init__(self, guard: Watch, loader: Iterable[T]) -> None:
        self._guard, self._loader = guard, loader

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._loader)

    def __iter__(self) -> Iterator[T]:
        return _Batches(self._guard, self._loader)


class _Batches(Generic[T]):
    """Iterates over the batches. It is not a generator, because Python drops a Ctrl-C while closing one."""

    def __init__(self, guard: Watch, loader: Iterable[T]) -> None:
        self._guard, self._are_steps = guard, guard._epoch_begins(loader)
        self._batches = iter(loader)
        if self._are_steps and type(self._batches).__weakrefoffset__:
            guard._iterator = weakref.ref(self._batches)

    def __iter__(self) -> "_Batches[T]":
        return self

    def __next__(self) -> T:
        if not (loop := self._guard._measured()) or not self._are_steps:
            return next(self._batches)
        loop.fetch_begins()
        try:
            batch = next(self._batches)
        except StopIteration:
            loop.epoch_ends()
            loop.enter(OTHER)
            raise
        loop.enter(loop.step_begins(batch))
        return batch
