"""Collects and judges the rules' claims on a run, so that no lost time is counted twice."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from ...analyse.rounds import MIN_ROUNDS, Rounds
from ...analyse.run import Run
from ...records.report import Finding
from ...records.steps import Array
from ..grading import badness, least_cost, limits
from .claims import Claim, Symptom, means_of
from .dating import stall_ceiling
from .judging import EPISODES_IN_RUN, INFO, WARNING, Judged, is_notable, judge
from .peers import in_turns
from .replay import gains
from .words import finding_of

# Claims explain a symptom if they cover this share of its time.
MOST = 0.5
# A few stalls are judged apart from the rest of a claim if they are this share of it.
STALLS_SHARE = 1 / 3

# A guard takes a rule's name, and gives a context manager that catches what the rule's code raises.
Guard = Callable[[str], AbstractContextManager[None]]


@dataclass
class _Problem:
    rule: str
    claim: Claim | Symptom
    judged: Judged
    symptoms: list["_Problem"] = field(default_factory=list)

    @property
    def is_in_doubt(self) -> bool:
        return self.judged.level < WARNING and self.judged.label.doubt is not None

    def explain(self, symptom: "_Problem") -> None:
        """Attaches `symptom` to this cause.

        Both are the same lost time, so its severity and cost are capped.
        """
        own, its = self.judged, symptom.judged
        if isinstance(symptom.claim, Symptom) and symptom.claim.trend_ms is not None:
            # A fault that grows steadily has no moment at which it set in.
            self.judged = replace(own, since_step=min(own.since_step, its.since_step), worse_since_step=None)
        if (its.level, its.price.cost) > (own.level, own.price.cost):
            symptom.judged = replace(own, label=its.label, since_step=its.since_step)
        self.symptoms.append(symptom)

    def findings(self) -> list[Finding]:
        own = finding_of(self.rule, self.judged, is_dated=isinstance(self.claim, Symptom))
        return [
            own,
            *(finding_of(one.rule, one.judged, is_dated=True, is_explained=True) for one in self.symptoms),
        ]


@dataclass(frozen=True)
class Balance:
    """The result of judging all claims."""

    findings: list[Finding]  # worst first, each followed by the symptoms that it explains
    ignored: list[Finding]
    doubts: list[Judged]  # losses that a user could not act on
    unexplained_ms: Array  # by round


class Ledger:
    def __init__(self, run: Run, guard: Guard) -> None:
        self.left = run  # without the time that has been claimed
        self._run, self._guard = run, guard
        self._claims: list[tuple[str, Claim, Run]] = []  # each with the run as its rule saw it
        self._take_the_rest: list[bool] = []
        self._symptoms: list[tuple[str, Symptom, Run]] = []

    def add(self, rule: str, claim: Claim | Symptom, seen: Run, takes_the_rest: bool) -> None:
        """Records a claim or symptom, and removes a claim's time from what later rules see.

        An ignored rule's claim is recorded too, or a more general rule would report the same time.
        """
        least = least_cost(seen.meta.thresholds)
        if isinstance(claim, Symptom):
            self._symptoms.append((rule, claim, seen))
        elif claim.at_least or is_notable(seen.rounds, claim.size_ms, least):
            self.left = replace(self.left, rounds=self.left.rounds.without(claim.ms))
            for one in _apart_from_stalls(seen.rounds, claim, least):
                self._claims.append((rule, one, seen))
                self._take_the_rest.append(takes_the_rest)

    def balance(self, others: list[Finding], recorded: Sequence[Finding]) -> Balance:
        """Judges all claims and symptoms, and returns the findings in order.

        `others` are findings that do not come from timings. The `recorded` findings are included unless they
        are found again.
        """
        run, left, ignore = self._run, self.left.rounds, self._run.meta.ignore
        unexplained_ms = np.zeros(len(left))
        if len(left) > 1 and not any(self._take_the_rest):
            unexplained_ms += left.gain_ms(in_turns(left))
        problems = []
        won = gains(run, [claim for _, claim, _ in self._claims], self._take_the_rest)
        for (rule, claim, seen), lost_ms, is_rest in zip(self._claims, won, self._take_the_rest, strict=True):
            if problem := self._judged(rule, claim, seen, lost_ms):
                problems.append(problem)
            if rule not in ignore and (problem.is_in_doubt if problem else is_rest):
                unexplained_ms += lost_ms
        causes = [one for one in problems if one.rule not in ignore and not one.is_in_doubt]
        for rule, symptom, seen in self._symptoms:
            cause = self._cause_of(symptom, causes)
            if cause and symptom.stop:
                continue
            is_explained = cause is not None and cause.judged.level >= WARNING
            if not (problem := self._judged(rule, symptom, seen, symptom.lost_ms, is_explained)):
                continue
            if not cause or cause.judged.level < min(problem.judged.level, WARNING):
                problems.append(problem)
            elif rule not in ignore and not problem.is_in_doubt:
                cause.explain(problem)
        worded = [one.findings() for one in problems if not one.is_in_doubt] + [[other] for other in others]
        worded += [[old] for old in recorded if not any(_is_found_again(old, new) for new, *_ in worded)]
        return Balance(
            findings=_in_order([some for some in worded if some[0].rule not in ignore]),
            ignored=[some[0] for some in worded if some[0].rule in ignore],
            doubts=[one.judged for one in problems if one.is_in_doubt and one.rule not in ignore],
            unexplained_ms=unexplained_ms,
        )

    def _judged(
        self, rule: str, claim: Claim | Symptom, seen: Run, lost_ms: Array, is_explained: bool = False
    ) -> _Problem | None:
        with self._guard(rule):
            starts = limits(rule, seen.meta.thresholds)
            judged = judge(claim, seen, self._run.rounds, lost_ms, starts, is_explained)
            if judged and (judged.level >= INFO or judged.label.doubt):
                return _Problem(rule, claim, judged)
        return None

    def _cause_of(self, symptom: Symptom, causes: list[_Problem]) -> _Problem | None:
        """The claim that grew most where the symptom did, if the claims together explain it."""
        rounds, grown = self._run.rounds, []
        # A fault that has ended cannot explain a change that lasts, but it is still in the whole run's mean.
        is_of_the_past = symptom.stop or not (symptom.start or symptom.trend_ms is not None)
        for one in causes:
            if isinstance(one.claim, Claim) and (is_of_the_past or not one.judged.until_step):
                before = means_of(rounds, one.claim.ms, slice(symptom.start)) if symptom.start else 0
                during = means_of(rounds, one.claim.ms, slice(symptom.start, symptom.stop))
                grown.append((np.maximum(during - before, 0), one))

        def covered_ms(ms: Array) -> float:
            return float(np.minimum(ms, symptom.grown_ms).sum(axis=1).max())

        if not grown or covered_ms(np.sum([ms for ms, _ in grown], axis=0)) <= MOST * covered_ms(
            symptom.grown_ms
        ):
            return None
        return max(grown, key=lambda one: covered_ms(one[0]))[1]


def _apart_from_stalls(rounds: Rounds, claim: Claim, least: float) -> list[Claim]:
    """Splits `claim` into a lasting loss and a few stalls, if it has both.

    The stalls are a separate fault, and must not set the lasting loss's price or ranks.
    """
    calm_ms = stall_ceiling(rounds, claim.size_ms, EPISODES_IN_RUN - 1 if claim.recurs else MIN_ROUNDS - 1)
    is_slight = rounds.share(claim.size_ms - calm_ms) < STALLS_SHARE * rounds.share(claim.size_ms)
    if is_slight or claim.at_least or not is_notable(rounds, calm_ms, least):
        return [claim]
    calm = calm_ms / np.maximum(claim.size_ms, 1e-9)
    return [claim.times(calm), replace(claim.times(1 - calm), error_ms=None, is_certain=False)]


def _is_found_again(old: Finding, new: Finding) -> bool:
    if not old.until_step or (old.rule, old.phase) != (new.rule, new.phase):
        return False
    overlaps = (new.since_step or 1) <= old.until_step and (old.since_step or 1) <= (
        new.until_step or old.until_step
    )
    return overlaps and set(new.ranks or old.ranks) >= set(old.ranks)


def _in_order(problems: list[list[Finding]]) -> list[Finding]:
    findings: list[Finding] = []
    for first, *explained in sorted(problems, key=lambda problem: badness(problem[0]), reverse=True):
        findings += [first, *[msgspec.structs.replace(one, explained_by=len(findings)) for one in explained]]
    return findings
