"""Runs each rule once, and makes one list of what they find."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import msgspec

from ..analyse.run import Run
from ..records.report import Finding
from .catalogue import built_in_rules
from .equal_hosts import with_equal_hosts
from .grading import grade
from .model.claims import Claim, Symptom
from .model.ledger import Balance, Ledger
from .rule import Cause, Rule, Stage, timed

Failed = Callable[[str, Exception], None]
Found = Finding | Cause | Claim | Symptom


def diagnose(run: Run, failed: Failed, own_rules: Sequence[Rule] = ()) -> Balance:
    """Runs all rules on `run`. If a rule raises, `failed` is called and the other rules still run."""

    @contextmanager
    def guard(rule: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failed(rule, error)

    ledger = Ledger(with_equal_hosts(run), guard)
    findings: list[Finding] = []
    ignored: list[Finding] = []  # An ignored rule of the user's may give its findings other names.
    for rule in sorted([*built_in_rules().values(), *own_rules], key=lambda rule: rule.stage):
        seen = ledger.left
        with guard(rule.name):
            for found in _listed(rule.check(seen)) if rule.stage == Stage.FACTS or timed(run) else ():
                if isinstance(found, Claim | Symptom):
                    ledger.add(rule.name, found, seen, takes_the_rest=rule.stage == Stage.REST)
                elif finding := grade(rule.name, found, run.meta.thresholds):
                    if isinstance(found, Cause):
                        finding = msgspec.structs.replace(finding, since_step=finding.since_step or 1)
                    (ignored if rule.name in run.meta.ignore else findings).append(finding)
    balance = ledger.balance(findings, run.meta.recorded)
    return replace(balance, ignored=[*balance.ignored, *ignored])


def _listed(result: Iterable[Found] | Finding | None) -> list[Found]:
    """A rule's result as a list. A user's `check` may return one finding or None instead of yielding."""
    found: list[Found] = [result] if isinstance(result, Finding) else list(result or ())
    for item in found:
        if not isinstance(item, Found):
            raise TypeError(f"check() must yield Finding objects, not {type(item).__name__}")
    return found
