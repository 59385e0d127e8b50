"""Infers a plain loop's steps, epochs and validation from the batches that it fetches.

A step is a batch from a DataLoader that a backward pass follows. A pass over a loader without gradients, with
the model in evaluation mode, or without any backward pass, is validation.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch

from scaleguard.measure.loop import Loop
from scaleguard.records.phases import BEFORE_FORWARD, DATA, FORWARD, OTHER, VALIDATION

from .surroundings import LoaderRef, data_of

# A GAN or PPO updates several times on one batch. More updates than this mean that batches come unseen.
MAX_UPDATES_A_BATCH = 256
# Up to this many updates may follow the end of a loader, since a wrapper may have read ahead.
MAX_UPDATES_WITHOUT_LOADER = 8

Original = Callable[[Any], Any]


@dataclass
class Fetched:
    """A batch that may turn out to be a step's."""

    batch: Any
    iterator: Callable[[], Any]
    loader: LoaderRef
    thread: int


class BatchSteps:
    def __init__(self) -> None:
        self.fetched: Fetched | None = None  # the latest batch, unless it has begun a step
        self.fetching: int | None = None  # the thread that is inside a loader
        # This is the thread of the open step, as long as no loader has been used since its batch came.
        self.stepping: int | None = None
        self.iterator: Callable[[], Any] = lambda: None  # the one whose batches begin steps
        self.has_trained = self.epoch_is_over = False
        self.updates = 0  # since the latest batch, or in a run without batches since the latest optimizer
        # Some programs train in evaluation mode, so the mode of each epoch's steps is noted.
        self.asks_for_mode = self._trains_in_train_mode = False
        self._data = 0  # the id of the data set that steps come from
        self._epoch_has_begun = False  # An epoch has begun, and its first batch has not come yet.

    @property
    def come_unseen(self) -> bool:
        """Whether there have been so many updates that the batches must come from elsewhere."""
        return self.updates > (MAX_UPDATES_WITHOUT_LOADER if self.epoch_is_over else MAX_UPDATES_A_BATCH)

    def open(self, loop: Loop, original: Original, loader: Any, may_begin_epoch: bool) -> Any:
        self.stepping = None
        if self._is_evaluating(loop):
            loop.enter(VALIDATION)
            return original(loader)
        if self.has_trained and may_begin_epoch and data_of(lambda: loader) == self._data:
            self._epoch_begins(loop)
            return original(loader)
        with loop.during(DATA):
            return original(loader)

    def fetch(self, loop: Loop, original: Original, iterator: Any, loader: LoaderRef) -> Any:
        is_current = iterator is self.iterator()
        if is_current and not self.epoch_is_over and self.has_trained:
            return self.fetch_step(loop, original, iterator)
        # The earlier batch of this iterator led to no backward pass.
        untrained = self.fetched is not None and self.fetched.iterator() is iterator
        takes_another = False
        if untrained and loop.has_called_model():
            loop.was_validating()
        elif self._is_evaluating(loop):
            loop.enter(VALIDATION)
        elif not self.has_trained:  # The step takes a second batch, or has skipped its first.
            takes_another = True
        elif data_of(loader) == self._data:
            self._epoch_begins(loop)
            self.iterator = weakref.ref(iterator)
            return self.fetch_step(loop, original, iterator)
        elif loop.current != VALIDATION:
            loop.fetch_begins()
        try:
            if takes_another:
                with loop.during(DATA):
                    batch = original(iterator)
                if is_current:
                    loop.step_takes_another_batch()
                return batch
            batch = self.fetch_undecided(original, iterator, loader)
        except StopIteration:
            self._runs_out(loop, is_current)
            raise
        if loop.current == DATA:
            loop.enter(BEFORE_FORWARD)
            loop.step_ends()
        return batch

    def fetch_step(self, loop: Loop, original: Original, iterator: Any) -> Any:
        """Take a batch that is known to begin a step."""
        try:
            thread = self.fetching = get_ident()
            self.fetched = self.stepping = None
            loop.fetch_begins()
            batch = original(iterator)
            self.has_trained, self._epoch_has_begun, self.updates = False, False, 0
            loop.enter(loop.step_begins(batch))
        except StopIteration:
            self._runs_out(loop, is_current=True)
            raise
        finally:
            self.fetching = None
        self.stepping = thread
        return batch

    def fetch_undecided(self, original: Original, iterator: Any, loader: LoaderRef) -> Any:
        self.fetched = None
        batch = original(iterator)
        if torch.is_grad_enabled():
            self.fetched, self.updates = Fetched(batch, weakref.ref(iterator), loader, get_ident()), 0
        return batch

    def fetch_within_step(self, loop: Loop, original: Original, iterator: Any, loader: LoaderRef) -> Any:
        """Take a batch in a loop whose steps the core cuts."""
        with loop.during(DATA):
            batch = original(iterator)
        self.fetched = Fetched(batch, weakref.ref(iterator), loader, get_ident())
        return batch

    def trains(self, loop: Loop) -> None:
        if fetched := self.fetched:
            self.begin_late(loop, fetched)
        # The program has left a validation loader early, or it was not validation.
        if loop.current == VALIDATION:
            loop.enter(FORWARD)
        self.has_trained = True

    def note_mode(self, loop: Loop) -> None:
        evaluates = loop.is_in_evaluation_mode()
        self._trains_in_train_mode, self.asks_for_mode = evaluates is False, evaluates is None

    def begin_late(self, loop: Loop, fetched: Fetched) -> None:
        """Begin a step whose forward pass is over already, since only now it is known to be one."""
        self.fetched, self._epoch_has_begun = None, False
        if self.epoch_is_over or self.iterator() is None:
            self.epoch_is_over, self.iterator, self._data = False, fetched.iterator, data_of(fetched.loader)
            loop.epoch_begins(here=False)
        self.asks_for_mode = True
        loop.step_begins(fetched.batch)

    def _runs_out(self, loop: Loop, is_current: bool) -> None:
        if is_current:
            self.epoch_is_over = True
            loop.epoch_ends()
        loop.enter(OTHER)

    def _epoch_begins(self, loop: Loop) -> None:
        if not self._epoch_has_begun:
            self.epoch_is_over, self._epoch_has_begun, self.asks_for_mode = False, True, True
            loop.enter(OTHER)
            loop.epoch_begins()
        loop.fetch_begins()

    def _is_evaluating(self, loop: Loop) -> bool:
        return not torch.is_grad_enabled() or (
            self._trains_in_train_mode and bool(loop.is_in_evaluation_mode())
        )
