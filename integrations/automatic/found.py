"""Begins and ends the runs of a plain loop, which is known only by its calls to torch.

The run begins at the first backward pass after a batch from a DataLoader, and ends with the process or its
process group.

The core cuts the steps of a pipeline, and of a loop that has no loader. Such a loop is known once a backward
pass follows an update, or at once where the rank has been sent its data.
"""

import atexit
import sys
import weakref
from collections.abc import Callable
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
from scaleguard.records.report import Report

from ..guard import TRAINS_ON, Guard
from .batches import MAX_UPDATES_WITHOUT_LOADER, BatchSteps
from .ends import end_with_the_process, end_with_the_task
from .surroundings import LoaderRef, running_engine, trainer_of
from .trainings import Optimizers, Updates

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


class FoundLoop(Guard):
    @classmethod
    def unless_switched_off(cls) -> "FoundLoop | None":
        return None if switched() is False else cls()

    def _constructed(self) -> None:
        self._faults = Faults()
        self._steps = BatchSteps()
        # Rank 0 has ended its run by closing its tracker. The others stay in it until new weights come.
        self._has_left_its_peers = False
        self._optimizers, self._done_updates = Optimizers(), Updates()  # of this training
        self._passes_with_loader = 0
        self._core_cuts_steps = False
        # These say what other ranks have sent since the latest optimizer was made, or the latest run ended.
        self._is_stage = self._is_sent_data = False
        self._left_engines: weakref.WeakSet[Any] = weakref.WeakSet()
        register_optimizer_step_post_hook(self._updated)
        hide_from_compiler("scaleguard.")

    def leave_in_child(self) -> None:
        self._session = self._loop = None
        self._steps.fetched = self._steps.fetching = self._steps.stepping = None

    def optimizer_made(self, optimizer: Any) -> None:
        """Notes a new optimizer.

        One for new weights after an epoch's end starts another run, as in a sweep.
        """
        known = self._optimizers.knows(optimizer)
        is_over = (
            self._steps.updates >= MIN_UPDATES_A_TRAINING
            if self._core_cuts_steps
            else self._steps.epoch_is_over
        )
        if self._loop and is_over and not known:
            self.end()
        if self._core_cuts_steps:
            self._steps.updates = 0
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
        if not loop or self._steps.fetching or not loop.is_measured():
            return original(loader)
        return self._steps.open(loop, original, loader, may_begin_epoch=not self._core_cuts_steps)

    def fetch(self, original: Callable[[Any], Any], iterator: Any, loader: LoaderRef) -> Any:
        """Take the next batch. A loader that is read inside another one is part of that."""
        steps, loop = self._steps, self._loop
        if steps.stepping == get_ident() and steps.has_trained and iterator is steps.iterator() and loop:
            return steps.fetch_step(loop, original, iterator)
        if loop is None and steps.fetched and steps.updates and not steps.fetching:
            self.trains()  # An optimizer has stepped on the last batch, without a call of `backward`.
            loop = self._loop
        if steps.fetching or not (loop.is_measured() if loop else not session.is_running()):
            return original(iterator)
        steps.fetching, steps.stepping = get_ident(), None
        try:
            if loop is None:
                return steps.fetch_undecided(original, iterator, loader)
            if not self._core_cuts_steps:
                return steps.fetch(loop, original, iterator, loader)
            if not torch.is_grad_enabled():
                return original(iterator)
            batch = steps.fetch_within_step(loop, original, iterator, loader)
            if self._is_stage:
                loop.batch_fetched(batch)
            return batch
        finally:
            steps.fetching = None

    def trains(self, loss: Any = None) -> None:
        """A backward pass is about to run from `loss`, or an optimizer has stepped."""
        steps = self._steps
        if steps.stepping == get_ident() and steps.updates <= MAX_UPDATES_WITHOUT_LOADER:
            steps.has_trained = True
            return
        if self._core_cuts_steps and self._has_found_a_loader():
            fetched = steps.fetched
            torch.compiler.disable(self.end)()
            steps.fetched = fetched
        loop = self._loop
        if loop is None:
            may_begin = (
                steps.fetched
                or self._done_updates.all
                or self._is_sent_data
                or "ignite.engine" in sys.modules
            )
            if may_begin and not (self._broken or session.is_running()):
                # A compiled step may be the caller, and the compiler would go on into all that this calls.
                torch.compiler.disable(self._begin_run)(loss)
            self._done_updates.backward_runs()
        elif self._core_cuts_steps:
            steps.fetched = None
        elif loop.is_measured() and not steps.fetching:
            steps.trains(loop)
            if steps.come_unseen:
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
        self._steps.fetched = self._steps.stepping = None
        self._optimizers, self._done_updates = Optimizers(), Updates()
        self._core_cuts_steps = self._is_stage = self._is_sent_data = False
        return self._report if was_running else None

    def _tracker_closes(self) -> None:
        known, self._has_left_its_peers = self._optimizers, find_job().world_size > 1
        self.end()
        self._optimizers = known

    def _has_found_a_loader(self) -> bool:
        if self._loop and self._loop.is_measured() and not self._is_stage:
            self._passes_with_loader = self._passes_with_loader + 1 if self._steps.fetched else 0
        return self._passes_with_loader >= PASSES_WITH_LOADER

    def _leave_steps_to_the_core(self, loop: Loop) -> None:
        self._core_cuts_steps, self._steps.updates, self._passes_with_loader = True, 0, 0
        self._steps.stepping = None
        loop.find_steps(by_update=self._is_stage)

    def _updated(self, *_: object) -> None:
        """Counts an optimizer step.

        No run may begin or end here: torch is iterating over the hooks it changes.
        """
        if is_dynamo_compiling():
            return
        steps = self._steps
        if steps.stepping == get_ident() and steps.has_trained and not steps.asks_for_mode:
            steps.updates += 1
            self._done_updates.add()
            return
        loop = self._loop
        if not (loop.is_measured() if loop else not session.is_running()):
            return
        steps.updates += 1
        self._done_updates.add()
        if self._core_cuts_steps:
            return
        if loop:
            if steps.fetched or not steps.has_trained:
                self.trains()  # The gradients came another way, as by `autograd.grad`.
            if steps.asks_for_mode:
                steps.note_mode(loop)
        elif steps.updates == 1 and remove_marker():
            atexit.register(self._say_if_never_begun)
        elif steps.updates > MAX_UPDATES_WITHOUT_LOADER and not session.has_run():
            self._faults.warn(NO_STEPS)

    def _say_if_never_begun(self) -> None:
        if not session.has_run():
            self._faults.warn(NO_STEPS)

    def _begin_run(self, loss: Any) -> None:
        fetched, self._steps.fetched = self._steps.fetched, None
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
                iterator=lambda: self._steps.iterator(),
                no_forward_events=NO_MODEL,
                give_way=self.end,
                trainer_step=None if is_by_batch else lambda: self._done_updates.all,
                updates_before=self._done_updates.after_backward or (self._steps.updates if fetched else 0),
            )

        self._start(describe, lambda _: None, tracker_closes=self._tracker_closes)
        if loop := self._loop:
            end_with_the_process(loop, self.end)
            end_with_the_task(loop, self.end)
            self._steps.epoch_is_over, self._steps.has_trained, self._steps.updates = True, True, 0
            if fetched and is_by_batch:
                self._steps.begin_late(loop, fetched)
            else:
                self._leave_steps_to_the_core(loop)

    def _attach_to(self, engine: Any) -> None:
        try:
            from ..ignite.handler import attach_in_mid_step

            attach_in_mid_step(engine)
        except Exception as error:
            self._faults.warn("could not attach to the engine", error)
