"""A finding in words, as every view shows it."""

import re
from collections.abc import Sequence

import msgspec
from msgspec import Struct, field

from ..records import wording
from ..records.report import Code, Finding
from ..records.stacks import OWN_MARK
from .evidence import in_words

MAX_CODE_LINES = 3


class Card(Struct, frozen=True, kw_only=True):
    """A finding, in words."""

    key: str = ""  # It stays the same while the finding's figures change.
    severity: str
    headline: str
    message: str
    fix: str
    evidence: list[tuple[str, str]]  # what was measured, and its value with the unit
    # A hang's stacks, the culprit's first. Each gives the ranks, and their frames as lines, innermost last.
    stacks: list[tuple[str, str]] = field(default_factory=list)
    when: str = ""  # a sentence, for a fault that began or ended during the run
    code: list[tuple[str, str]] = field(default_factory=list)  # a file and line, and what happens there

    @property
    def text(self) -> str:
        """The message, and when the fault began and ended."""
        return f"{self.message} {self.when}".strip()


class _Stack(Struct):
    ranks: list[int]
    frames: list[str]
    own: list[int] = field(default_factory=list)  # the indices of the user's frames
    worker: bool = False

    @property
    def whose(self) -> str:
        return "a loader worker of " * self.worker + wording.ranks(self.ranks)


def card(finding: Finding, prefix: str = "", changes: Sequence[Finding] = ()) -> Card:
    """The card for a finding. The messages of `changes`, the findings that it explains, follow its own."""
    stacks = _stacks(finding)
    # Connections have a figure, and a hang's places are in its headline, its message and its stacks.
    elsewhere = ["connections"] * isinstance(finding.evidence.get("connections"), list)
    elsewhere += ["positions", "stacks", "line"] * finding.is_hang
    message = " ".join(one.message for one in (finding, *changes))
    return Card(
        key=prefix + finding.subject,
        severity=finding.severity,
        headline=prefix + finding.headline,
        message=message,
        fix=finding.fix,
        evidence=in_words({key: value for key, value in finding.evidence.items() if key not in elsewhere}),
        stacks=[(stack.whose, _marked(stack, finding.code)) for stack in stacks if stack.frames],
        when=_when(finding, message),
        code=[_code_line(code, finding, stacks) for code in finding.code[:MAX_CODE_LINES]],
    )


def _stacks(finding: Finding) -> list[_Stack]:
    try:
        return msgspec.convert(finding.evidence.get("stacks", []), list[_Stack]) if finding.is_hang else []
    except msgspec.ValidationError:  # Evidence is free-form, and may come from an edited file.
        return []


def _as_frame(code: Code) -> str:
    return f"{code.file}:{code.line} in {code.function}"


def _marked(stack: _Stack, code: Sequence[Code]) -> str:
    """The stack as text, with the user's frames marked.

    Run folders of formats 1 and 2 do not list those frames, so the finding's own lines of code count too.
    """
    named = {_as_frame(one) for one in code if one.own}
    return "\n".join(
        OWN_MARK * (at in stack.own or frame in named) + frame for at, frame in enumerate(stack.frames)
    )


def _when(finding: Finding, message: str) -> str:
    """When the fault began and ended, unless `message` says so already."""
    since, until = finding.since_step or 1, finding.until_step
    unsaid = [
        step
        for step in (since, until)
        if step and step > 1 and not re.search(rf"(steps?|to) {step:,}\b", message)
    ]
    if finding.is_hang or not unsaid:
        return ""
    return f"It began at step {since:,} and " + (f"ended at step {until:,}." if until else "has not ended.")


def _code_line(code: Code, finding: Finding, stacks: Sequence[_Stack]) -> tuple[str, str]:
    remarks = [f"in {code.function}"]
    if not finding.is_hang:
        remarks += [f"{wording.percent(code.share)} of that time", code.activity or ""]
    elif ranks := sorted({rank for one in stacks if _as_frame(code) in one.frames for rank in one.ranks}):
        remarks.append(f"on {wording.ranks(ranks)}")
    remarks.append("" if code.own else "library code")
    return f"{code.file}:{code.line}", ", ".join(filter(None, remarks))
