"""Finds the built-in rules, and writes each one's page from the rule itself."""

import difflib
from functools import cache

from ..errors import ScaleGuardError
from ..plugins import subclasses_in
from ..records.report import Finding
from . import rules
from .rule import Rule


@cache
def built_in_rules() -> dict[str, Rule]:
    return {kind.name: kind() for kind in sorted(subclasses_in(rules, Rule), key=lambda kind: kind.name)}


def rule_of(finding: Finding) -> type[Rule]:
    """The class of a finding's rule. A user's rule is unknown when a run is read, so it gets `Rule`."""
    rule = built_in_rules().get(finding.rule)
    return type(rule) if rule else Rule


def no_such_rule(name: str) -> str:
    close = difflib.get_close_matches(name, built_in_rules(), 1)
    return f"there is no rule {name!r}; " + (
        f"did you mean {close[0]!r}?" if close else "see `scaleguard explain`"
    )


def sections(name: str) -> dict[str, str]:
    """The texts of a rule's page, by their titles."""
    rule = built_in_rules().get(name)
    if rule is None:
        raise ScaleGuardError(no_such_rule(name))
    texts = {
        "What it detects": rule.detects,
        "Why it matters": rule.matters,
        "Fix": rule.fix,
        "Known false alarms": rule.false_alarms,
        "Not yet seen on hardware": rule.unseen_on_hardware,
    }
    return {title: text for title, text in texts.items() if text}


def _page(name: str) -> str:
    return "\n\n".join([f"## {name}", *(f"**{title}.** {text}" for title, text in sections(name).items())])


def reference() -> str:
    """The text of docs/reference/rules.md."""
    opening = (
        "# Rules\n\n`make docs` generates this page from the rules. `scaleguard explain RULE` prints one "
        "entry, and [Options](options.md) says how to ignore a rule, change its thresholds or add your own."
    )
    return "\n\n".join([opening, *map(_page, built_in_rules())]) + "\n"
