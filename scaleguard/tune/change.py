"""What a change is, and what it gets to see of a run."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ..analyse.run import Run
from ..plugins import subclasses_in
from ..records.report import Finding, Report
from ..records.tuning import Settings, Value
from . import changes
from .notes import Notes, RankNotes

if TYPE_CHECKING:
    from ..measure.loop import Setting

# The ranks note where the script makes or calls each of these.
LOADER, DDP, OPTIMIZER, ANOMALY, RECOMPUTING = "loader", "ddp", "optimizer", "anomaly", "recomputing"
# A finding without a price is tried in the order of one that costs this share of the run.
UNPRICED = 0.1


@dataclass(frozen=True)
class Seen:
    """One run of the command."""

    run: Run
    report: Report
    notes: Notes

    @property
    def first(self) -> RankNotes:
        return self.notes.ranks[0]

    @property
    def is_on_gpu(self) -> bool:
        return self.run.facts().device.kind == "cuda"

    @property
    def uses_ddp(self) -> bool:
        return self.run.world_size > 1 and self.run.facts().model.parallelism == "ddp"

    @property
    def epoch_steps(self) -> int | None:
        """The steps of an epoch as they were counted, or else as the data set's length implies."""
        run, loader = self.run, self.run.facts().loader
        if run.epoch_steps:
            return round(run.epoch_steps)
        if not loader.dataset_length or not run.work.batch_size:
            return None
        return max(round(loader.dataset_length / (loader.shard or (0, 1))[1] / run.work.batch_size), 1)

    def finding(self, *rules: str, phase: str | None = None) -> Finding | None:
        found = (one for one in self.report.findings if one.rule in rules and phase in (None, one.phase))
        return next(found, None)


@dataclass(frozen=True)
class Proposal:
    """Settings to try together."""

    settings: Settings
    share: float  # of the run's time, which they could win at most
    why: str
    fallback: "Proposal | None" = None  # to try if these break the job or change its training

    @classmethod
    def against(cls, finding: Finding, fallback: "Proposal | None" = None, **settings: Value) -> "Proposal":
        return cls(settings, finding.cost or UNPRICED, finding.headline, fallback)


class Change(ABC):
    """One setting. `apply` and `run_begins` run in the job, and import torch only when they are called."""

    name: ClassVar[str]
    kind: ClassVar[type] = bool
    limits: ClassVar[tuple[float, float]] = (0, 1)
    leaves_alone: ClassVar[Value | None] = None  # the value that means: as the script has it
    module: ClassVar[str] = "torch"  # `apply` runs once this has been imported.
    place: ClassVar[str] = ""  # the kind of object whose line of the script is to be changed
    changes_numbers: ClassVar[bool] = False
    reorders_sums: ClassVar[bool] = False  # The same numbers are added in another order, so rounding differs.
    regroups_samples: ClassVar[bool] = False
    moves_draws: ClassVar[bool] = False  # Random draws during loading come from other generators.
    starts_slowly: ClassVar[bool] = False  # A trial that takes far longer than the others has not hung.
    note: ClassVar[str] = ""  # what the user should know before keeping it

    @abstractmethod
    def propose(self, seen: Seen) -> Iterable[Proposal]:
        """Yield what is worth trying on the evidence of this run."""

    def apply(self, value: Value) -> None:  # noqa: B027
        """Put the wrappers in place. They call `applied.took_effect` once they have changed something."""

    def run_begins(self, value: Value, setting: "Setting") -> None:  # noqa: B027
        """Training is about to begin, or is in its first step."""

    @abstractmethod
    def line(self, run: Run, value: Value) -> str:
        """What this trainer's user writes in the script for the same effect."""


@functools.cache
def all_changes() -> dict[str, Change]:
    return {kind.name: kind() for kind in subclasses_in(changes, Change)}


def changes_in(settings: Settings) -> list[Change]:
    return [all_changes()[name] for name in settings]
