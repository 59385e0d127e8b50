"""Applies the budget between updates: says which steps are brief, and switches the timing of collectives."""

import time

from ...records.steps import Flag
from ..collectives.calls import Collectives
from .budget import Budget
from .instrument import Instrument, Rank

# The checks of the first batches and backward passes are over by this step, and none before it is brief.
FIRST_BRIEF_STEP = 128
# Brief steps that follow each other are accounted for together, about this often and at most so many.
ACCOUNTING_S, ACCOUNTED_STEPS = 0.05, 256
_TRAINED = Flag.BACKWARD | Flag.UPDATED


class Schedule(Instrument):
    """A timed step is timed from its own fetch until the next step's batch has come.

    In a single process that accumulates no gradients, the brief steps up to the next accounting form a
    streak. The recorder begins those by itself, and neither this nor any other instrument hears of them.
    """

    def __init__(self, rank: Rank, collectives: Collectives | None, warmup_steps: int) -> None:
        super().__init__(rank)
        # Blame needs the size of each input, unless the rounds are left out for their untimed collectives.
        self.may_be_brief = collectives is not None or rank.job.world_size == 1
        self.next_flags = 0  # of the step that comes next
        self.has_accounted = True  # as the open step ends
        self._collectives, self._warmup_steps = collectives, warmup_steps
        self._budget = Budget(is_alone=collectives is None)
        self._has_updated = False
        self._decided_in = self._updates = 0
        self._began, self._steps_before, self._calls_before = time.perf_counter(), 0, 0  # when last accounted
        self._account_at = 0  # the step after which the brief ones are accounted for at the latest
        # Without collectives, the meter asks for the decision once the batch has come.
        self.needs_every_step = collectives is not None

    def fetch_begins(self) -> None:
        """Decide on the next step, once."""
        recorder = self.recorder
        step, flags = recorder.steps, recorder.flags
        if self._decided_in == step or recorder.thread is None:
            return
        self._updates += step - self._decided_in - 1  # Each step of a streak is an update.
        self._decided_in = step
        if self._has_updated and flags & _TRAINED == Flag.BACKWARD:
            return  # The gradients are being accumulated.
        self._updates, now = self._updates + 1, time.perf_counter()
        self.has_accounted = step >= self._account_at or now >= self._began + ACCOUNTING_S
        if self.has_accounted:
            self._has_updated |= bool(flags & Flag.UPDATED)
            self._account(step, now)

    def step_begins(self, batch: object) -> None:
        if self._collectives and self.next_flags:
            self._collectives.stop_timing(self._budget.takes_kernels_out)

    def _account(self, step: int, now: float) -> None:
        budget, collectives = self._budget, self._collectives
        calls, was_timed = collectives.calls if collectives else 0, not self.next_flags
        steps, self._account_at = step - self._steps_before, step
        if step > self._warmup_steps:
            spent = now - self._began, calls - self._calls_before, steps, self._updates
            if budget.times_next(step, *spent):
                self.next_flags = 0
                if collectives and not was_timed:
                    collectives.start_timing()
            else:
                is_brief = self.may_be_brief and budget.step_is_costly and step >= FIRST_BRIEF_STEP
                self.next_flags = Flag.BRIEF * is_brief | Flag.ESTIMATED * bool(collectives)
                self._account_at = budget.next_timed(step + 1, ACCOUNTED_STEPS * is_brief)
        is_streak = self.next_flags == Flag.BRIEF and steps == self._updates
        self.recorder.allow_streak(self._account_at * is_streak, now + ACCOUNTING_S)
        self._began, self._steps_before, self._calls_before, self._updates = now, step, calls, 0
