"""Finds the built-in rules, and writes each one's page from the rule itself."""

import difflib
import importlib
import pkgutil
from functools import cache

from ..errors import ScaleGuardError
from . import rules
from .rule import Rule


@cache
def built_in_rules() -> dict[str, Rule]:
    found: dict[str, Rule] = {}
    for entry in pkgutil.iter_modules(rules.__path__):
        module = importlib.import_module(f"{rules.__name__}.{entry.name}")
        for value in vars(module).values():
            # Python 3.10 takes `list[int]` for a class, and `issubclass` then raises.
            is_rule = isinstance(value, type) and Rule in value.__mro__
            if is_rule and value.__module__ == module.__name__:
                found[value.name] = value()
    return dict(sorted(found.items()))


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
    """docs/rules.md."""
    opening = (
        "# Rules\n\n`make docs` generates this page from the rules. `scaleguard explain RULE` prints one "
        "entry, and [Options](options.md) says how to ignore a rule, change its thresholds or add your own."
    )
    return "\n\n".join([opening, *map(_page, built_in_rules())]) + "\n"
