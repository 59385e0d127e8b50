"""Rank 0's record of which ranks still answer, and of whether the job hangs."""

from ..records.packet import Stall, Status
from .stalls import stall_alone, stall_of


class Roster:
    def __init__(self, world_size: int, silent_after_s: float) -> None:
        self.statuses: dict[int, Status] = {}
        # Silence is measured up to this time, so that a slow store makes no rank look silent.
        self.collected_at = 0.0
        self.excused_until = 0.0  # After the store has failed, the ranks need a while to come back to it.
        self.overdue: set[int] = set()  # the ranks whose wait torch is about to end
        self._world_size, self._silent_after_s = world_size, silent_after_s
        self._heard_at: dict[int, float] = {}

    def note(self, rank: int, status: Status, now: float) -> None:
        self.statuses[rank] = status
        self._heard_at[rank] = now
        self.overdue.add(rank) if status.is_overdue and not status.finished else self.overdue.discard(rank)

    def unheard(self) -> list[int]:
        if len(self.statuses) == self._world_size:
            return []
        return [rank for rank in range(self._world_size) if rank not in self.statuses]

    def finished(self) -> list[int]:
        return [rank for rank, status in self.statuses.items() if status.finished]

    def not_heard_since(self, moment: float) -> list[int]:
        """The ranks that have not finished and have sent no status since `moment`."""
        return [
            rank for rank, at in self._heard_at.items() if at < moment and not self.statuses[rank].finished
        ]

    def silent(self) -> list[int]:
        """Ranks that died, froze or raised."""
        since = self.collected_at - self._silent_after_s if self.collected_at > self.excused_until else 0.0
        return sorted(
            rank
            for rank, status in self.statuses.items()
            if status.failed or (self._heard_at[rank] < since and not status.finished)
        )

    def stall(self, store_answers: bool) -> Stall | None:
        """The job hangs when every rank that answers has stood still for longer than is usual for it.

        It also does when one rank's wait is overdue, whatever the others are doing.
        """
        own = self.statuses[0]
        if not (own.is_stuck or (self.overdue and store_answers)):
            return None
        if not store_answers and own.may_be_done:
            return None
        if not store_answers:
            return stall_alone(0, own, "the job's store does not answer, so no other rank can be seen", False)
        silent = self.silent()
        answering = {rank: self.statuses[rank] for rank in self.statuses.keys() - silent}
        if not self.overdue & answering.keys() and not _all_stand_still(list(answering.values())):
            return None
        failed = {rank: self.statuses[rank] for rank in silent if self.statuses[rank].failed}
        return stall_of(answering | failed, silent, self.unheard())


def _all_stand_still(statuses: list[Status]) -> bool:
    if any(status.idle_s < status.limit_s and not status.finished for status in statuses):
        return False
    if all(status.may_be_done or status.finished for status in statuses):
        return False
    # Ranks that wait at a later step show that training was not over.
    last_step = max(status.step for status in statuses)
    return not any(status.is_working and status.step == last_step for status in statuses)
