"""Runs the rules over the whole run and over its recent window, and makes one list of what they find."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec

from ..analyse.run import Run
from ..records.report import Finding
from .catalogue import built_in_rules
from .changes import with_their_causes
from .equal_hosts import with_equal_hosts
from .grading import THRESHOLDS, grade, level, limits
from .rule import HICCUPS_IN_ONE_PLACE, Cause, Rule, Stage
from .spans import dated
from .window import with_the_present

Failed = Callable[[str, Exception], None]


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]  # worst first
    ignored: list[Finding]
    doubts: list[Cause]  # costly, but nothing that a user could act on


def diagnose(run: Run, failed: Failed, own_rules: Sequence[Rule] = ()) -> Diagnosis:
    """A rule that raises goes to `failed`, and costs only its own findings."""
    built_in = list(built_in_rules().values())
    whole = _Pass(run, failed, [*built_in, *own_rules])
    causes = [dated(run, finding) if timed else finding for finding, timed in whole.causes]
    if window := run.window:
        present = _Pass(
            window, failed, [rule for rule in built_in if Stage.SETUP < rule.stage < Stage.CHANGE]
        )
        causes = with_the_present(
            run, window, causes, [finding for finding, timed in present.causes if timed]
        )
    causes += run.meta.recorded
    hidden = {*run.meta.ignore, *whole.ignored_names}
    shown = ([finding for finding in part if finding.rule not in hidden] for part in (causes, whole.changes))
    ignored = [finding for finding in causes if finding.rule in hidden]
    return Diagnosis(with_their_causes(*shown), ignored, whole.doubts)


class _Pass:
    """The rules, stage by stage, each on the rounds with the earlier causes replayed away."""

    def __init__(self, run: Run, failed: Failed, rules: Sequence[Rule]) -> None:
        self.causes: list[tuple[Finding, bool]] = []  # each with whether it comes from timings
        self.changes: list[Finding] = []
        self.doubts: list[Cause] = []
        self.ignored_names: set[str] = set()  # those that an ignored rule of the user's gives its findings
        self._run, self._replayed = run, with_equal_hosts(run)
        self._failed = failed
        silent: list[tuple[Rule, Run]] = []  # each with the run as it saw it
        for stage in Stage:
            if stage == Stage.REMAINDER:
                # What hid behind a straggler shows once that is replayed away, and must keep its own name.
                for rule in [rule for rule, seen in silent if seen is not self._replayed]:
                    self._apply(rule)
            for rule in rules:
                if rule.stage == stage and not self._apply(rule) and stage == Stage.SPECIFIC:
                    silent.append((rule, self._replayed))

    def _apply(self, rule: Rule) -> bool:
        """Returns whether the rule has had its say."""
        said = False
        try:
            for cause in _listed(rule.check(self._run if rule.stage == Stage.CHANGE else self._replayed)):
                said |= self._take(rule, cause)
        except Exception as error:
            self._failed(rule.name, error)
            return True
        return said

    def _take(self, rule: Rule, cause: Cause | Finding) -> bool:
        meta, rounds = self._run.meta, self._replayed.rounds
        if isinstance(cause, Finding):
            if finding := grade(rule.name, cause, meta.thresholds):
                self.causes.append((finding, False))
                self.ignored_names.update([finding.rule] if rule.name in meta.ignore else [])
            return True
        finding = grade(rule.name, self._as_habit(cause) if self._run.whole else cause, meta.thresholds)
        if finding and finding.severity == "info" and cause.doubt:
            if (cause.cost or 0) >= limits(rule.name, meta.thresholds)[1] and rule.name not in meta.ignore:
                self.doubts.append(cause)
        elif finding and (rule.stage == Stage.CHANGE or cause.is_detail):
            self.changes.append(finding)
        elif finding:
            timed = cause.cost is not None and rule.stage != Stage.SETUP
            self.causes.append((finding if timed else _from_the_start(finding), timed))
        # A rule that is ignored, or whose threshold was raised, still takes its time. Otherwise a general
        # rule would report it instead.
        elif level(cause, list(THRESHOLDS.values())) < 0:
            return False
        if cause.removed is not None:
            self._replayed = replace(self._replayed, rounds=rounds.without(cause.removed))
        return True

    def _as_habit(self, cause: Cause) -> Cause:
        """In a window of a few seconds, one checkpoint or one epoch's start looks large, and must not
        count."""
        rounds, sustained = self._replayed.rounds, cause.cost if cause.sustained is None else cause.sustained
        if cause.cost and sustained and cause.removed is not None:
            removed = cause.removed.sum(axis=2)
            if (alone := rounds.price(removed)) > cause.cost / 2:  # It does not hide behind another cause.
                sustained = min(sustained, cause.cost * rounds.price(removed, HICCUPS_IN_ONE_PLACE) / alone)
        return replace(cause, sustained=sustained, at_least=None)


def _from_the_start(finding: Finding) -> Finding:
    return msgspec.structs.replace(finding, since_step=finding.since_step or 1)


def _listed(result: Iterable[Finding | Cause] | Finding | None) -> list[Finding | Cause]:
    """A user's `check` may return one finding, or nothing, where it was meant to yield."""
    found: list[Finding | Cause] = [result] if isinstance(result, Finding) else list(result or ())
    for item in found:
        if not isinstance(item, Finding | Cause):
            raise TypeError(f"check() must yield Finding objects, not {type(item).__name__}")
    return found
