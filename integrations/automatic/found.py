"""Infers a plain loop's steps and validation from its calls to torch.

A step is a batch from a DataLoader that a backward pass follows. The run begins at the first such backward
pass, and ends with the process or its process group. A pass over a loader without gradients, with the model
in evaluation mode, or without any backward pass, is validation.

The core cuts the steps of a pipeline, and of a loop that has no loader. Such a loop is known once a backward
pass follows an update, or at once where the rank has been sent its data.
"""

import atexit
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from scaleguard.autostart.marker import remove_marker
from scaleguard.live import session
from scaleguard.live.endings import is_failing
from scaleguard.live.faults import Faults
from scaleguard.live.options import switched
from scaleguard.measure.collectives.roles import holds_activations
from scaleguard.measure.facts.job import find_job
from scaleguard.measure.facts.model import main_device
from scaleguard.measure.loop import Loop, Setting, hide_from_compiler
from scaleguard.records.phases import BEFORE_FORWARD, DATA, FORWARD, OTHER, VALIDATION
from scaleguard.records.report import Report

from ..guard import TRAINS_ON, Guard
from .ends import end_with_the_process, end_with_the_task
from .surroundings import LoaderRef, data_of, running_engine, trainer_of
from .trainings import Optimizers, Updates

# A GAN or PPO updates several times on one batch. More updates than this mean that batches come unseen.
MAX_UPDATES_A_BATCH = 256
# Up to this many updates may follow the end of a loader, since a wrapper may have read ahead.
MAX_UPDATES_WITHOUT_LOADER = 8
# Without a loader, an optimizer for new weights starts another training only after so many updates. One that
# comes sooner belongs to an inner loop.
MIN_UPDATES_A_TRAINING = 32
# A loop that seemed to have no loader counts as having one after this many passes in a row with a batch.
PASSES_WITH_LOADER = 3
NO_STEPS = (
    "cannot tell this loop's steps, because it has neither a DataLoader nor a `backward` after an update; "
    "put the loop under `with scaleguard.watch(model) as guard:` and iterate over `guard.steps(batches)`"
)
NO_MODEL = 'put the loop under `scaleguard.watch`, and forward in `with guard.phase("forward"):`'


@dataclass
class _Fetched:
    """A batch that may turn out to be a step's."""

    batch: Any
    iterator: Callable[[], Any]
    loader: LoaderRef
    thread: int


class FoundLoop(Guard):
    @classmethod
    def unless_switched_off(cls) -> "FoundLoop | None":
        return None if switched() is False else cls()

    def _constructed(self) -> None:
        self._faults = Faults()
        self._fetched: _Fetched | None = None  # the latest batch, unless it has begun a step
        self._fetching: int | None = None  # the thread that is inside a loader
        self._data = 0  # the id of the data set that steps come from
        self._iterator: Callable[[], Any] = lambda: None  # the one whose batches begin steps
        self._has_trained = self._epoch_is_over = False
        # The thread of the open step, as long as no loader has been used since that step's batch came.
        self._stepping: int | None = None
        # Rank 0 has ended its run by closing its tracker. The others stay in it until new weights come.
        self._has_left_its_peers = False
        # Some programs train in evaluation mode, so the mode of each epoch's steps is noted.
        self._trains_in_train_mode = self._asks_for_mode = False
        self._epoch_has_begun = False  # An epoch has begun, and its first batch has not come yet.
        self._updates = 0  # since the latest batch, or in a run without batches since the latest optimizer
        self._optimizers, self._done_updates = Optimizers(), Updates()  # of this training
        self._passes_with_loader = 0
        self._core_cuts_steps = False
        # These say what other ranks have sent since the latest optimizer was made, or the latest run ended.
        self._is_stage = self._is_sent_data = False
        self._left_engines: weakref.WeakSet[Any] = weakref.WeakSet()
        register_optimizer_step_post_hook(self._updated)
        hide_from_compiler("scaleguard.")

    def leave_in_child(self) -> None:
        self._session = self._loop = self._fetched = self._fetching = self._stepping = None

    def optimizer_made(self, optimizer: Any) -> None:
        """Notes a new optimizer.

        One for new weights after an epoch's end starts another run, as in a sweep.
        """
        known = self._optimizers.knows(optimizer)
        is_over = self._updates >= MIN_UPDATES_A_TRAINING if self._core_cuts_steps else self._epoch_is_over
        if self._loop and is_over and not known:
            self.end()
        if self._core_cuts_steps:
            self._updates = 0
        elif not self._loop:
            self._is_stage = self._is_sent_data = False
        self._has_left_its_peers &= known
        if not known:
            self._optimizers.add(optimizer)

    def receives(self, tensors: Any, from_one_to_one: bool) -> bool:
        """The rank takes part in a receive, a broadcast or a scatter. Returns whether it is a stage."""
        if self._loop is None and torch.is_grad_enabled():
            self._is_stage |= from_one_to_one and type(tensors) is list and holds_activations(tensors)
            self._is_sent_data = True
        return self._is_stage

    def open(self, original: Callable[[Any], Any], loader: Any) -> Any:
        """Make a loader's iterator, which starts its workers."""
        loop = self._loop
        if not loop or self._fetching or not loop.is_measured():
            return original(loader)
        self._stepping = None
        if self._is_evaluating(loop):
            loop.enter(VALIDATION)
            return original(loader)
        if self._has_trained and not self._core_cuts_steps and data_of(lambda: loader) == self._data:
            self._epoch_begins(loop)
            return original(loader)
        with loop.during(DATA):
            return original(loader)

    def fetch(self, original: Callable[[Any], Any], iterator: Any, loader: LoaderRef) -> Any:
        """Take the next batch. A loader that is read inside another one is part of that."""
        if (
            self._stepping == get_ident()
            and self._has_trained
            and iterator is self._iterator()
            and self._loop
        ):
            return self._fetch_step(self._loop, original, iterator)
        if self._loop is None and self._fetched and self._updates and not self._fetching:
            self.trains()  # An optimizer has stepped on the last batch, without a call of `backward`.
        loop = self._loop
        if self._fetching or not (loop.is_measured() if loop else not session.is_running()):
            return original(iterator)
        self._fetching, self._stepping = get_ident(), None
        try:
            if loop is None:
                return self._fetch_undecided(original, iterator, loader)
            if self._core_cuts_steps:
                return self._fetch_within_step(loop, original, iterator, loader)
            return self._fetch_measured(loop, original, iterator, loader)
        finally:
            self._fetching = None

    def trains(self, loss: Any = None) -> None:
        """A backward pass is about to run from `loss`, or an optimizer has stepped."""
        if self._stepping == get_ident() and self._updates <= MAX_UPDATES_WITHOUT_LOADER:
            self._has_trained = True
            return
        if self._core_cuts_steps and self._has_found_a_loader():
            fetched = self._fetched
            torch.compiler.disable(self.end)()
            self._fetched = fetched
        loop = self._loop
        if loop is None:
            may_begin = (
                self._fetched
                or self._done_updates.all
                or self._is_sent_data
                or "ignite.engine" in sys.modules
            )
            if may_begin and not (self._broken or session.is_running()):
                # A compiled step may be the caller, and the compiler would go on into all that this calls.
                torch.compiler.disable(self._begin_run)(loss)
            self._done_updates.backward_runs()
        elif self._core_cuts_steps:
            self._fetched = None
        elif loop.is_measured() and not self._fetching:
            if fetched := self._fetched:
                self._begin_late(loop, fetched)
            # The program has left a validation loader early, or it was not validation.
            if loop.current == VALIDATION:
                loop.enter(FORWARD)
            self._has_trained = True
            if self._updates > (MAX_UPDATES_WITHOUT_LOADER if self._epoch_is_over else MAX_UPDATES_A_BATCH):
                self._leave_steps_to_the_core(loop)

    def trains_from_several(self, tensors: Any) -> None:
        """Like `trains`, for `torch.autograd.backward` and `grad`, which a pipeline calls directly."""
        if self._loop is None and self._is_stage:
            self.trains(tensors[0] if type(tensors) in (list, tuple) and tensors else tensors)

    def end(self, failed: bool = False) -> Report | None:
        """End the run, if there is one, and return its report.

        It has also failed if an exception is on its way out, or has ended the program.
        """
        was_running = self._session is not None
        self._finish(failed or is_failing())
        self._fetched = self._stepping = None
        self._optimizers, self._done_updates = Optimizers(), Updates()
        self._core_cuts_steps = self._is_stage = self._is_sent_data = False
        return self._report if was_running else None

    def _tracker_closes(self) -> None:
        known, self._has_left_its_peers = self._optimizers, find_job().world_size > 1
        self.end()
        self._optimizers = known

    def _fetch_undecided(self, original: Callable[[Any], Any], iterator: Any, loader: LoaderRef) -> Any:
        self._fetched = None
        batch = original(iterator)
        if torch.is_grad_enabled():
            self._fetched, self._updates = _Fetched(batch, weakref.ref(iterator), loader, get_ident()), 0
        return batch

    def _fetch_within_step(
        self, loop: Loop, original: Callable[[Any], Any], iterator: Any, loader: LoaderRef
    ) -> Any:
        if not torch.is_grad_enabled():
            return original(iterator)
        with loop.during(DATA):
            batch = original(iterator)
        self._fetched = _Fetched(batch, weakref.ref(iterator), loader, get_ident())
        if self._is_stage:
            loop.batch_fetched(batch)
        return batch

    def _has_found_a_loader(self) -> bool:
        if self._loop and self._loop.is_measured() and not self._is_stage:
            self._passes_with_loader = self._passes_with_loader + 1 if self._fetched else 0
        return self._passes_with_loader >= PASSES_WITH_LOADER

    def _leave_steps_to_the_core(self, loop: Loop) -> None:
        self._core_cuts_steps, self._updates, self._passes_with_loader = True, 0, 0
        self._stepping = None
        loop.find_steps(by_update=self._is_stage)

    def _fetch_measured(
        self, loop: Loop, original: Callable[[Any], Any], iterator: Any, loader: LoaderRef
    ) -> Any:
        is_current = iterator is self._iterator()
        if is_current and not self._epoch_is_over and self._has_trained:
            return self._fetch_step(loop, original, iterator)
        # The earlier batch of this iterator led to no backward pass.
        untrained = self._fetched is not None and self._fetched.iterator() is iterator
        takes_another = False
        if untrained and loop.has_called_model():
            loop.was_validating()
        elif self._is_evaluating(loop):
            loop.enter(VALIDATION)
        elif not self._has_trained:  # The step takes a second batch, or has skipped its first.
            takes_another = True
        elif data_of(loader) == self._data:
            self._epoch_begins(loop)
            self._iterator = weakref.ref(iterator)
            return self._fetch_step(loop, original, iterator)
        elif loop.current != VALIDATION:
            loop.fetch_begins()
        try:
            if takes_another:
                with loop.during(DATA):
                    batch = original(iterator)
                if is_current:
                    loop.step_takes_another_batch()
                return batch
            batch = self._fetch_undecided(original, iterator, loader)
        except StopIteration:
            self._runs_out(loop, is_current)
            raise
        if loop.current == DATA:
            loop.enter(BEFORE_FORWARD)
            loop.step_ends()
        return batch

    def _fetch_step(self, loop: Loop, original: Callable[[Any], Any], iterator: Any) -> Any:
        thread = self._fetching = get_ident()
        self._fetched = self._stepping = None
        try:
            loop.fetch_begins()
            batch = original(iterator)
            self._has_trained, self._epoch_has_begun, self._updates = False, False, 0
            loop.enter(loop.step_begins(batch))
        except StopIteration:
            self._runs_out(loop, is_current=True)
            raise
        finally:
            self._fetching = None
        self._stepping = thread
        return batch

    def _runs_out(self, loop: Loop, is_current: bool) -> None:
        if is_current:
            self._epoch_is_over = True
            loop.epoch_ends()
        loop.enter(OTHER)

    def _epoch_begins(self, loop: Loop) -> None:
        if not self._epoch_has_begun:
            self._epoch_is_over, self._epoch_has_begun, self._asks_for_mode = False, True, True
            loop.enter(OTHER)
            loop.epoch_begins()
        loop.fetch_begins()

    def _begin_late(self, loop: Loop, fetched: _Fetched) -> None:
        """Begin a step whose forward pass is over already, since only now it is known to be one."""
        self._fetched, self._epoch_has_begun = None, False
        if self._epoch_is_over or self._iterator() is None:
            self._epoch_is_over, self._iterator, self._data = (
                False,
                fetched.iterator,
                data_of(fetched.loader),
            )
            loop.epoch_begins(here=False)
        self._asks_for_mode = True
        loop.step_begins(fetched.batch)

    def _is_evaluating(self, loop: Loop) -> bool:
        return not torch.is_grad_enabled() or (
            self._trains_in_train_mode and bool(loop.is_in_evaluation_mode())
        )

    def _updated(self, *_: object) -> None:
        """Counts an optimizer step.

        No run may begin or end here: torch is iterating over the hooks it changes.
        """
        if is_dynamo_compiling():
            return
        if self._stepping == get_ident() and self._has_trained and not self._asks_for_mode:
            self._updates += 1
            self._done_updates.add()
            return
        loop = self._loop
        if not (loop.is_measured() if loop else not session.is_running()):
            return
        self._updates += 1
        self._done_updates.add()
        if self._core_cuts_steps:
            return
        if loop:
            if (
                self._fetched or not self._has_trained
            ):  # The gradients came another way, as by `autograd.grad`.
                self.trains()
            if self._asks_for_mode:
                evaluates = loop.is_in_evaluation_mode()
                self._trains_in_train_mode, self._asks_for_mode = evaluates is False, evaluates is None
        elif self._updates == 1 and remove_marker():
            atexit.register(self._say_if_never_begun)
        elif self._updates > MAX_UPDATES_WITHOUT_LOADER and not session.has_run():
            self._faults.warn(NO_STEPS)

    def _say_if_never_begun(self) -> None:
        if not session.has_run():
            self._faults.warn(NO_STEPS)

    def _begin_run(self, loss: Any) -> None:
        fetched, self._fetched = self._fetched, None
        if self._has_left_its_peers:
            self._faults.warn(TRAINS_ON)
            return
        if "ignite.engine" in sys.modules and (engine := running_engine()):
            if engine not in self._left_engines:
                self._left_engines.add(engine)
                self._attach_to(engine)
            return
        fetched = fetched if fetched and fetched.thread == get_ident() else None
        if not (fetched or self._done_updates.all or self._is_sent_data):
            return
        loader = fetched.loader() if fetched and fetched.loader else None
        is_by_batch = fetched is not None and not self._is_stage

        # Where the optimizer's weights are offloaded to the CPU, the loss shows the device.
        tensors = [*self._optimizers.first_weights, loss]

        def describe() -> Setting:
            return Setting(
                trainer=trainer_of(loader),
                models=(),
                device=main_device((), [tensor for tensor in tensors if tensor is not None]),
                loader=loader,
                iterator=lambda: self._iterator(),
                no_forward_events=NO_MODEL,
                give_way=self.end,
                trainer_step=None if is_by_batch else lambda: self._done_updates.all,
                updates_before=self._done_updates.after_backward or (self._updates if fetched else 0),
            )

        self._start(describe, lambda _: None, tracker_closes=self._tracker_closes)
        if loop := self._loop:
            end_with_the_process(loop, self.end)
            end_with_the_task(loop, self.end)
            self._epoch_is_over, self._has_trained, self._updates = True, True, 0
            if fetched and is_by_batch:
                self._begin_late(loop, fetched)
            else:
                self._leave_steps_to_the_core(loop)

    def _attach_to(self, engine: Any) -> None:
        try:
            from ..ignite.handler import attach_in_mid_step

            attach_in_mid_step(engine)
        except Exception as error:
            self._faults.warn("could not attach to the engine", error)
