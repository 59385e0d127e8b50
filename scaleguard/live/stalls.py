"""Keeps a record of each time that the job made no progress. The rule `hang` explains those records."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ..records.packet import Stall, StalledRanks, Status
from ..records.phases import CHECKPOINT, PHASES

# A run's report keeps this many of the latest.
MAX_STALLS = 4


class Stalls:
    def __init__(self) -> None:
        self.records: tuple[Stall, ...] = ()
        self.resumed_s = 0.0  # the total time of the stalls that have ended, except those in a checkpoint
        self._began: float | None = None

    @property
    def ongoing(self) -> bool:
        return self._began is not None

    def as_of(self, now: float) -> tuple[Stall, ...]:
        """The records, in which a stall that goes on has its duration so far."""
        if self._began is None:
            return self.records
        return *self.records[:-1], replace(self.records[-1], lasted_s=round(now - self._began, 1))

    def begin(self, stall: Stall, began: float) -> None:
        self.records, self._began = (*self.records[1 - MAX_STALLS :], stall), began

    def end_if_moved(self, moved_at: float) -> None:
        """Ends the ongoing stall if `moved_at`, this rank's last progress, came after the stall began."""
        # The two times are rounded differently, so progress is what comes clearly later.
        if self._began is not None and moved_at >= self._began + 0.01:
            *earlier, last = self.records
            if not any(0 in one.ranks and one.status.phase == PHASES[CHECKPOINT] for one in last.groups):
                self.resumed_s += moved_at - self._began
            self.records, self._began = (
                (*earlier, replace(last, resumed_after_s=moved_at - self._began)),
                None,
            )


def stall_of(statuses: Mapping[int, Status], silent: Sequence[int] = (), absent: Sequence[int] = ()) -> Stall:
    """A stall from the ranks' statuses. Ranks at the same place share one, to keep the record small."""
    places: dict[Status, list[int]] = {}
    for rank, status in sorted(statuses.items()):
        places.setdefault(replace(status, idle_s=0, limit_s=0), []).append(rank)
    groups = (
        StalledRanks(ranks=tuple(ranks), status=replace(place, idle_s=min(statuses[r].idle_s for r in ranks)))
        for place, ranks in places.items()
    )
    return Stall(groups=tuple(groups), silent=tuple(silent), absent=tuple(absent))


def stall_alone(rank: int, status: Status, why: str, blames_rank_0: bool) -> Stall:
    """A stall as one rank sees it when it cannot see the others. `why` says what became of them."""
    return replace(stall_of({rank: status}), alone=why, blames_rank_0=blames_rank_0)
