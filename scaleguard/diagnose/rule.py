"""What a rule is, and what it hands back."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

from ..analyse.rounds import MIN_ROUNDS
from ..analyse.run import Run
from ..records import wording
from ..records.facts import RankFacts
from ..records.meta import RunMeta
from ..records.report import Finding, Severity
from .model.claims import Claim, Description, Symptom


class Stage(IntEnum):
    """The order in which rules claim lost time, so that the one with the more direct evidence gets it."""

    FACTS = 0  # The rule claims no time, and sees the run as it was measured.
    COUNTED = 1  # A timer or a counter says what the time is.
    PEERS = 2  # The same ranks take longer than their peers.
    PHASE = 3  # The time is what remains of a phase.
    REST = 4


@dataclass(frozen=True, kw_only=True)
class Cause(Description):
    """A finding from facts, before it is graded."""

    cost: float | None = None  # It is counted and not estimated, so it has no confidence interval.
    at_least: Severity | None = None  # for a setup that is wrong whatever it costs
    since_step: int | None = None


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
    stage: ClassVar[Stage] = Stage.FACTS
    immediate: ClassVar[bool] = False  # logged as soon as it is found, without waiting for it to last
    # In `compare`, these words replace the times of a phase. They may hold {ranks}, {are} and {phase}.
    in_brief: ClassVar[str] = ""
    # These words qualify the verdict on a healthy job. They may hold the keys of the finding's evidence.
    in_verdict: ClassVar[str] = ""
    names_a_cause: ClassVar[bool] = True  # False where it only says that the job is slower
    # Set where the finding makes a run's speed unfit to compare. It completes "The run ..." in a warning.
    spoils_speed: ClassVar[str] = ""
    costs_step_time: ClassVar[bool] = True  # False where its cost lies outside the steps
    may_be_the_host: ClassVar[bool] = False  # whether replacing the culprit's host may fix it

    @abstractmethod
    def check(self, run: Run) -> Iterable[Finding | Cause | Claim | Symptom]:
        """Yield what is wrong with `run`, if anything."""


def timed(run: Run) -> bool:
    """Whether there are enough rounds to draw conclusions from timings."""
    return len(run.rounds) >= MIN_ROUNDS and run.rounds.step_ms > 0


def host_name(run: Run, rank: int) -> str:
    return _place(run.facts(rank))


def who(run: Run, ranks: Sequence[int]) -> str:
    """ "Rank 3 (node-b)", to open a sentence."""
    return named_ranks(run.meta, ranks)


def named_ranks(meta: RunMeta, ranks: Sequence[int]) -> str:
    places = dict.fromkeys(_place(meta.ranks[rank]) for rank in ranks if rank in meta.ranks)
    hosts = wording.listed(filter(None, places))
    return wording.sentence(wording.ranks(ranks)) + (f" ({hosts})" if hosts else "")


def _place(facts: RankFacts) -> str:
    return f"{facts.host} on {facts.node}" if facts.node else facts.host


def culprits(run: Run, ranks: Iterable[int]) -> list[int]:
    """`ranks` as a finding lists them: none, where they are the whole job."""
    found = sorted(map(int, ranks))
    return [] if len(found) == run.world_size else found


def where(run: Run, ranks: Sequence[int]) -> str:
    """ " on rank 3 (node-b)", or nothing where `ranks` are the whole job."""
    return f" on r{who(run, ranks)[1:]}" if culprits(run, ranks) else ""


def for_trainer(run: Run, otherwise: str, **by_trainer: str) -> str:
    """The text for this run's trainer: lightning, ignite, transformers, accelerate or fabric.

    `otherwise` is the text for plain torch, which every trainer's user can fall back on.
    """
    return by_trainer.get(run.facts().trainer, otherwise)
