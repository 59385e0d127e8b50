"""Tries each proposal on top of the winners so far, and then confirms the winners in fresh runs."""

import contextlib
import math
from collections.abc import Collection
from dataclasses import dataclass, field

from ..records.tuning import Settings, settings_text
from .agenda import Agenda
from .change import Proposal, changes_in
from .length import first_run, longer_for, steps_for
from .measured import Measured, OutOfTime, RunFailed, Runner
from .notes import Notes
from .pairs import MIN_GAIN, MOST_PAIRS, USUAL_PAIRS, Estimate, gain
from .sameness import TrainsDifferently, same_training

# Checking adds up to a millisecond to a step. The checked pair counts only where steps take this long.
CHECKED_STEP_MS = 20
# Confirming goes on until the interval reaches no further than this share of the gain to either side.
SHARP = 1 / 3
# A run that takes this many times as long as the longest so far, and this much more, has hung.
PATIENCE, SPARE_S = 3, 15.0


@dataclass
class Comparison:
    """Runs with and without some settings, in pairs."""

    before: Settings
    after: Settings
    gains: list[float] = field(default_factory=list)
    sameness: str = ""  # what the check of the training has found equal
    failure: str = ""  # why the settings lose, whatever their speed
    is_over: bool = False  # Otherwise the budget or the user has cut it short.

    @property
    def estimate(self) -> Estimate | None:
        return Estimate.of(self.gains)

    @property
    def is_proven(self) -> bool:
        return not self.failure and self.estimate is not None and self.estimate.is_proven


class Search:
    """The search for the best settings.

    Its attributes are always current, so an interrupted one can be reported.
    """

    def __init__(self, runner: Runner, steps: int | None, also: Collection[str]) -> None:
        self.agenda = Agenda(also)
        self.runs: list[Measured] = []
        self.trials: list[tuple[Proposal, Comparison]] = []
        self.confirmation: Comparison | None = None
        self.winners: Settings = {}
        self.steps = steps or 0
        self.failure = ""  # of a run that had worked before
        self._runner, self._given_steps, self._budget_s = runner, steps, runner.seconds_left()

    def run(self) -> None:
        """Runs the search. Raises RunFailed or OutOfTime only where not even the first run succeeds."""
        self.runs.append(first := first_run(self._runner, self.steps or None))
        self.steps = self.steps or steps_for(first, self._budget_s)
        self.agenda.learn_from(first.seen, {})
        with contextlib.suppress(OutOfTime):
            try:
                is_longer = self.steps > 2 * len(first.steps.ms) or _reaches_an_epoch(first, self.steps)
                if not self.agenda.waiting and is_longer and not first.is_whole_job:
                    self.agenda.learn_from(self._run({}, False, "measuring for longer", 1).seen, {})
                while self._can_afford(2) and (proposal := self.agenda.take()):
                    self._try(proposal)
            except RunFailed as failure:
                self.failure = str(failure)
            if self.winners:
                self._confirm()

    def _try(self, proposal: Proposal) -> None:
        trial = Comparison(self.winners, self.winners | proposal.settings)
        self.trials.append((proposal, trial))
        label = settings_text(proposal.settings)
        while not (trial.failure or trial.is_over):
            is_checked = not trial.sameness and (trial.is_proven or self._is_check_free(trial))
            if len(trial.gains) >= 2 and not is_checked and not self._can_afford(1, trial):
                break
            if (pair := self._pair(trial, label, is_checked)) and is_checked:
                self._check(trial, proposal, *pair)
            elif pair:
                self.agenda.learn_from(pair[0].seen, self.winners)
                _require_effect(trial, proposal, pair[1])
            estimate = trial.estimate
            is_lost = estimate is not None and (estimate.is_hopeless or len(trial.gains) >= MOST_PAIRS)
            trial.is_over = bool(trial.sameness) if trial.is_proven else is_lost
        trial.is_over |= bool(trial.failure)
        if trial.is_proven:
            self.winners = trial.after
            self.steps = self._given_steps or longer_for(
                self.latest(self.winners), self.runs[0], self.steps, self._budget_s
            )
            self.agenda.start_over()
            self.agenda.learn_from(self.latest(self.winners).seen, self.winners)
        elif trial.failure:
            self.agenda.broke(proposal)

    def _is_check_free(self, trial: Comparison) -> bool:
        """Whether to check the next pair: it is needed anyway, may well win, and its timing would count."""
        if len(trial.gains) != 1 or trial.gains[0] < MIN_GAIN:
            return False
        return bool(self.latest(trial.after).steps.ms.mean() >= CHECKED_STEP_MS)

    def _check(self, trial: Comparison, proposal: Proposal, before: Measured, after: Measured) -> None:
        def again() -> Notes:
            others = [run for run in self.runs if run.is_checked and run.settings == trial.before]
            if other := next((run for run in others if run is not before), None):
                return other.seen.notes
            return self._run(
                trial.before, True, "seeing whether the job repeats itself", 4 * USUAL_PAIRS
            ).seen.notes

        try:
            trial.sameness = same_training(
                before.seen.notes, after.seen.notes, again, changes_in(proposal.settings)
            )
        except TrainsDifferently as difference:
            trial.failure = f"It trains differently: {difference}."

    def _confirm(self) -> None:
        self.confirmation = fresh = Comparison({}, self.winners)
        while not fresh.is_over and self._runner.seconds_left() >= 2 * self._usual_s():
            try:
                self._pair(fresh, "confirming", checked=False)
            except RunFailed as failure:
                self.failure = str(failure)
                return
            estimate = fresh.estimate if len(fresh.gains) >= USUAL_PAIRS else None
            is_sharp = estimate and estimate.is_proven and estimate.margin <= SHARP * estimate.mean
            is_decided = estimate is not None and (is_sharp or estimate.is_hopeless)
            fresh.is_over = bool(fresh.failure) or is_decided or len(fresh.gains) >= MOST_PAIRS

    def _pair(self, comparison: Comparison, label: str, checked: bool) -> tuple[Measured, Measured] | None:
        """Runs the job with and without the settings. The order alternates, so that drift favours neither."""
        number, done = len(comparison.gains), {}
        pairs_left = max(USUAL_PAIRS - number, 1)
        if comparison is not self.confirmation:
            pairs_left += USUAL_PAIRS * (len(self.agenda.waiting) + 1)
        label = f"{label}, {'checking' if checked else f'pair {number + 1}'}"
        for at, is_changed in enumerate((True, False) if number % 2 else (False, True)):
            settings, side = (comparison.after, "with") if is_changed else (comparison.before, "without")
            if not (number or at) and comparison is not self.confirmation and self._would_repeat(settings):
                done[is_changed] = self.runs[-1]
                continue
            try:
                done[is_changed] = self._run(settings, checked, f"{label}, {side}", 2 * pairs_left - at)
            except RunFailed as failure:
                if not is_changed:
                    raise
                comparison.failure = f"It breaks the job: {failure}."
                return None
        before, after = done[False], done[True]
        if not checked or min(before.steps.ms.mean(), after.steps.ms.mean()) >= CHECKED_STEP_MS:
            comparison.gains.append(gain(before.steps, after.steps))
        return before, after

    def _would_repeat(self, settings: Settings) -> bool:
        """Whether the run that has just ended can stand for one with these settings."""
        last = self.runs[-1]
        is_as_long = last.is_whole_job or len(last.steps.ms) + 1 >= self.steps
        return last.settings == settings and not last.is_checked and is_as_long

    def _run(self, settings: Settings, checked: bool, label: str, runs_left: int) -> Measured:
        longest_s = max(run.seconds * max(self.steps / (len(run.steps.ms) + 1), 1) for run in self.runs)
        starts_slowly = any(change.starts_slowly for change in changes_in(settings))
        limit_s = math.inf if starts_slowly else PATIENCE * longest_s + SPARE_S
        self.runs.append(run := self._runner.run(settings, self.steps, checked, label, runs_left, limit_s))
        return run

    def latest(self, settings: Settings) -> Measured:
        """The latest unchecked run with `settings`.

        A checked run's pinned draws would mislead a diagnosis.
        """
        return next(run for run in reversed(self.runs) if run.settings == settings and not run.is_checked)

    def _usual_s(self) -> float:
        recent = self.runs[-4:]
        return sum(run.seconds for run in recent) / len(recent)

    def _can_afford(self, pairs: int, trial: Comparison | None = None) -> bool:
        """Whether the budget has room for `pairs` more pairs.

        Time is kept for confirming the winners and, once a trial is undecided after the usual pairs, for the
        waiting proposals.
        """
        kept = USUAL_PAIRS * bool(self.winners)
        if trial and len(trial.gains) >= USUAL_PAIRS:
            kept = USUAL_PAIRS + 2 * len(self.agenda.waiting)
        return self._runner.seconds_left() >= 2 * (pairs + kept) * self._usual_s()


def _require_effect(trial: Comparison, proposal: Proposal, after: Measured) -> None:
    if missed := [name for name in proposal.settings if name in after.seen.run.facts().not_applied]:
        trial.failure = f"It cannot be applied: {missed[0]} found nothing to change in this job."


def _reaches_an_epoch(first: Measured, steps: int) -> bool:
    """Whether a run of `steps` would see a second epoch begin, which the first run has not."""
    return not first.seen.run.epoch_steps and (first.seen.epoch_steps or math.inf) <= steps
