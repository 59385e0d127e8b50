"""What a rule is, and what it hands back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar

from ..analyse.rounds import Rounds
from ..analyse.run import Run
from ..records import wording
from ..records.report import Bound, Code, Finding, Severity
from ..records.steps import Array

# With fewer rounds than this, one hiccup looks like a pattern.
MIN_ROUNDS = 4
# Handing over a batch or calling a callback takes up to this long per step however well it is done.
FLOOR_MS = 1.0
# Many quick callbacks, or a trainer's own loop, take up to this long, and nothing in them is to blame.
UNNAMED_MS = 5 * FLOOR_MS
# A busy machine stalls any rank in any phase. More stalls than this in one place are not its doing.
HICCUPS_IN_ONE_PLACE = 2
# Costs are stored to a hundredth of a percent.
COST_DIGITS = 4


class Stage(IntEnum):
    """Rules run in this order, each on the rounds with the earlier causes replayed away."""

    SETUP = 0  # facts alone
    SPECIFIC = 1  # a named mechanism
    CONTENTION = 2
    STRAGGLER = 3
    PHASE = 4  # one phase, whoever is in it
    REMAINDER = 5
    CHANGE = 6  # sees the run as measured, and stands beside its cause


@dataclass(frozen=True, kw_only=True)
class Cause:
    """A finding before it is graded."""

    message: str
    fix: str
    ranks: Sequence[int] = ()
    phase: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    code: Sequence[Code] = ()  # Findings about a step's time get theirs from the stack samples instead.
    cost: float | None = None
    bound: Bound | None = None  # set where `cost` is only a bound
    sustained: float | None = None  # the cost without one-off spikes; a warning needs this much
    at_least: Severity | None = None  # for a setup that is wrong whatever it costs
    # Where a user could not act on this as mere information, this says what is unknown instead. It then
    # becomes a finding only if it is serious.
    doubt: str | None = None
    since_step: int | None = None  # set by a rule that knows when it began; otherwise that is worked out
    # It only adds to a finding about the same time, and stands by itself only where there is none.
    is_detail: bool = False
    removed: Array | None = None  # [round, rank, phase]: the time this cause takes from later rules


class Rule(ABC):
    """One cause of poor scaling. Subclass it and pass an instance in the `rules` option.

    `check` runs every few seconds on rank 0, off the training thread. The texts make the rule's page.
    """

    name: ClassVar[str]
    detects: ClassVar[str] = ""
    matters: ClassVar[str] = ""
    fix: ClassVar[str] = ""
    false_alarms: ClassVar[str] = ""
    unseen_on_hardware: ClassVar[str] = ""  # the part, if any, that was tested on simulated facts only
    stage: ClassVar[Stage] = Stage.SETUP
    immediate: ClassVar[bool] = False  # said at first sight, rather than once it has lasted

    @abstractmethod
    def check(self, run: Run) -> Iterable[Finding | Cause]:
        """Yield what is wrong with `run`, if anything."""


def timed(run: Run) -> bool:
    """Whether there are enough rounds to draw conclusions from timings."""
    return len(run.rounds) >= MIN_ROUNDS and run.rounds.step_ms > 0


def hiccups(rounds: Rounds) -> int:
    """How many of the worst rounds a busy machine could account for."""
    return 1 + min(len(rounds) // 25, math.isqrt(len(rounds)) // 3)


def host_name(run: Run, rank: int) -> str:
    facts = run.facts(rank)
    return f"{facts.host} on {facts.node}" if facts.node else facts.host


def who(run: Run, ranks: Sequence[int]) -> str:
    """ "Rank 3 (node-b)", to open a sentence."""
    hosts = wording.listed(dict.fromkeys(name for rank in ranks if (name := host_name(run, rank))))
    return wording.sentence(wording.ranks(ranks)) + (f" ({hosts})" if hosts else "")


def culprits(run: Run, ranks: Iterable[int]) -> list[int]:
    """`ranks` as a finding lists them: none, where they are the whole job."""
    found = sorted(map(int, ranks))
    return [] if len(found) == run.world_size else found


def where(run: Run, ranks: Sequence[int]) -> str:
    """ " on rank 3 (node-b)", or nothing where `ranks` are the whole job."""
    return f" on r{who(run, ranks)[1:]}" if culprits(run, ranks) else ""


def for_trainer(run: Run, otherwise: str, **by_trainer: str) -> str:
    """The text for this run's trainer: lightning, ignite, transformers, accelerate or fabric.

    `otherwise` speaks of plain torch, which every trainer's user can fall back on.
    """
    return by_trainer.get(run.facts().trainer, otherwise)


def costs(run: Run, cost: float, bound: Bound | None = None) -> str:
    share = " ".join(filter(None, [bound, wording.percent(round(cost, COST_DIGITS))]))
    return f"That costs {share} of {'each step now' if run.whole else 'this run'}."
