"""Rank 0's view of who is there, and of whether the job hangs."""

from collections.abc import Mapping

from ..diagnose.hangs import explain_alone, explain_hang
from ..records.packet import Status
from ..records.report import Finding


class Roster:
    def __init__(self, world_size: int, silent_after_s: float) -> None:
        self.statuses: dict[int, Status] = {}
        self.collected_at = 0.0  # silence is measured up to here, so that a slow store silences nobody
        self._world_size, self._silent_after_s = world_size, silent_after_s
        self._heard_at: dict[int, float] = {}

    def note(self, rank: int, status: Status, now: float) -> None:
        self.statuses[rank] = status
        self._heard_at[rank] = now

    def unheard(self) -> list[int]:
        if len(self.statuses) == self._world_size:
            return []
        return [rank for rank in range(self._world_size) if rank not in self.statuses]

    def finished(self) -> list[int]:
        return [rank for rank, status in self.statuses.items() if status.finished]

    def silent(self) -> list[int]:
        """Ranks that died, froze or raised."""
        since = self.collected_at - self._silent_after_s
        return sorted(
            rank
            for rank, status in self.statuses.items()
            if status.failed or (self._heard_at[rank] < since and not status.finished)
        )

    def hang(self, hosts: Mapping[int, str], store_answers: bool) -> Finding | None:
        """The job hangs when every rank that answers has stood still for longer than is usual for it."""
        own = self.statuses[0]
        if own.idle_s < own.limit_s:
            return None
        if not store_answers:
            return explain_alone(
                0, own, "the job's store does not answer, so no other rank can be seen", False
            )
        silent = self.silent()
        answering = {rank: self.statuses[rank] for rank in self.statuses.keys() - silent}
        if any(status.idle_s < status.limit_s and not status.finished for status in answering.values()):
            return None
        failed = {rank: self.statuses[rank] for rank in silent if self.statuses[rank].failed}
        return explain_hang(answering | failed, silent, hosts, self.unheard())
