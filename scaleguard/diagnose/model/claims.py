"""The types that timing rules and the pricing code in this package exchange."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...analyse.rounds import ByPhase, Rounds
from ...analyse.run import Run
from ...records.phases import PHASES
from ...records.report import Bound, Code, Severity
from ...records.steps import Array
from .interval import Price

# A rank is named along with the worst one if it loses at least this share of that one's time.
BESIDE_THE_WORST = 1 / 3


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a rule says of a fault."""

    message: str
    fix: str
    ranks: Sequence[int] = ()
    phase: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    code: Sequence[Code] = ()
    bound: Bound | None = None  # set where the cost is only a bound


@dataclass(frozen=True, kw_only=True)
class Label(Description):
    """A rule's description of a loss. The cost and the steps are inserted between `message` and `details`."""

    details: Sequence[str] = ()
    # This much of the loss in a step may be the machine's doing. It lowers the interval's lower end.
    chance_ms: float = 0.0
    # If set, this says what is unknown about the loss, so that a user could not act on it. The loss then
    # counts as unexplained, unless it is large enough for a warning.
    doubt: str | None = None


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A claim with its price. All fields cover only the part of the run in which the fault shows."""

    run: Run  # Its rounds are those that the rule saw, without the time of earlier claims.
    measured: Rounds
    ms: ByPhase
    price: Price
    since_step: int
    until_step: int | None
    is_explained: bool  # It is a symptom, and another finding names its cause.

    @property
    def step_ms(self) -> float:
        """What the fix would win in a step."""
        return self.price.cost * self.measured.step_ms

    @property
    def cost_alone(self) -> float:
        """What the fix would win if no other fault were fixed."""
        return self.measured.share(self.measured.gain_ms(np.sum(list(self.ms.values()), axis=0)))

    @cached_property
    def means(self) -> Array:
        """The claimed time in a step, as [rank, phase]."""
        return means_of(self.measured, self.ms)

    @property
    def ranks(self) -> list[int]:
        return main_ranks(self.means.sum(axis=1))

    @property
    def phase(self) -> int:
        return int(self.means.sum(axis=0).argmax())


@dataclass(frozen=True)
class Claim:
    """Lost time that a rule knows the reason for. It is removed from the run before later rules see it."""

    ms: ByPhase  # what each rank would be spared
    label: Callable[[Loss], Label]  # It is called only for a loss that is large enough to report.
    error_ms: Array | None = None  # by round: where `ms` is an estimate, the noise that went into that
    # It comes in episodes by design, as checkpoints do, so even a few of them show that it will recur.
    recurs: bool = False
    is_certain: bool = False  # The setup shows that it will recur, so one episode is enough.
    in_turns: bool = False  # as for `Rounds.gain_ms`
    at_least: Severity | None = None  # for a setup that is wrong whatever it costs

    @cached_property
    def spared(self) -> Array:
        return sum(self.ms.values())  # type: ignore[return-value]

    @cached_property
    def size_ms(self) -> Array:
        """By round, the most that any rank is spared."""
        return self.spared.max(axis=1)  # type: ignore[no-any-return]

    def times(self, factor: Array) -> "Claim":
        """The claim with each round's time multiplied by its `factor`."""
        return replace(self, ms={phase: ms * factor[:, None] for phase, ms in self.ms.items()})


@dataclass(frozen=True, kw_only=True)
class Symptom:
    """Lost time that a claim may explain, such as a slowdown. It is a separate finding only if none does."""

    lost_ms: Array  # by round
    grown_ms: Array  # [rank, phase]: where that time went, in a mean step from `start` on
    label: Callable[[Loss], Label]
    start: int = 0  # its first round
    stop: int | None = None  # the round after its last, once it is over
    trend_ms: Array | None = None  # by round: for a loss that grows steadily, the line that it follows

    @property
    def error_ms(self) -> Array | None:
        """The term that is added to the loss before resampling, like `Claim.error_ms`.

        It subtracts the trend, so that steady growth does not count as noise.
        """
        return None if self.trend_ms is None else -self.trend_ms


def main_ranks(per_rank: Array) -> list[int]:
    """The ranks whose value is at least BESIDE_THE_WORST of the largest in `per_rank`."""
    return np.flatnonzero(per_rank.clip(0) >= BESIDE_THE_WORST * per_rank.max()).tolist()


def means_of(rounds: Rounds, ms: ByPhase, part: slice = slice(None)) -> Array:
    """The mean per step, as [rank, phase]."""
    means = np.zeros((rounds.phases.shape[1], len(PHASES)))
    for phase, values in ms.items():
        means[:, phase] = rounds.per_step(values, part)
    return means


def by_stretch(run: Run, claim_in: Callable[[Run], Claim | None]) -> Iterator[Claim]:
    """Calls `claim_in` on each stretch of the run, and merges the results into one claim.

    It is for rules whose evidence is means or counters.
    """
    found = [(part, claim) for part in run.rounds.stretches if (claim := claim_in(run.part(part)))]
    if not found:
        return
    ms: dict[int, Array] = {}
    for part, claim in found:
        for phase, values in claim.ms.items():
            ms.setdefault(phase, np.zeros_like(run.rounds.late))[part] = values
    sizes = [run.rounds[part].per_step(claim.spared).max() for part, claim in found]
    # The label is that of the latest stretch whose loss is comparable to the largest.
    yield replace(found[main_ranks(np.array(sizes))[-1]][1], ms=ms)
