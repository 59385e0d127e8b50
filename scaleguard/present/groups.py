"""Folds many ranks into a few rows, by host, with the culprits kept apart."""

from dataclasses import dataclass

from ..records import wording
from ..records.phases import PHASES
from ..records.report import RankReport, Report


@dataclass(frozen=True)
class RankGroup:
    ranks: list[int]
    host: str  # or "12 hosts"
    phases_ms: dict[str, float | None]  # means over the ranks
    culprit: bool

    @property
    def label(self) -> str:
        """ "rank 3 (node-b)" or "ranks 0-7 (node-a)"."""
        return f"{wording.ranks(self.ranks)} ({self.host})"


def rank_groups(report: Report, limit: int) -> list[RankGroup]:
    """At most `limit` rows in rank order: one per rank if they fit, else per host, else the slowest hosts."""
    culprits = {rank for f in report.findings if f.severity != "info" for rank in f.ranks}
    if len(report.ranks) <= limit:
        parts = [[rank] for rank in report.ranks]
    else:
        by_host: dict[tuple[str | None, bool], list[RankReport]] = {}
        for rank in report.ranks:
            by_host.setdefault((rank.host, rank.rank in culprits), []).append(rank)
        parts = sorted(by_host.values(), key=lambda part: (part[0].rank not in culprits, _least_wait(part)))
        if len(parts) > limit:
            rest = [rank for part in parts[limit - 2 :] for rank in part]
            sides = ([rank for rank in rest if (rank.rank in culprits) == side] for side in (True, False))
            parts = parts[: limit - 2] + [side for side in sides if side]
    return sorted((_group(part, culprits) for part in parts), key=lambda group: group.ranks[0])


def _least_wait(part: list[RankReport]) -> float:
    """The rank that waits least is the slowest."""
    return min(rank.phases_ms["wait"] or 0 for rank in part)


def _group(part: list[RankReport], culprits: set[int]) -> RankGroup:
    hosts = {rank.host for rank in part}
    means: dict[str, float | None] = {}
    for phase in PHASES:
        known = [ms for rank in part if (ms := rank.phases_ms[phase]) is not None]
        means[phase] = sum(known) / len(known) if known else None
    host = f"{len(hosts)} hosts" if len(hosts) > 1 else part[0].host or "no records"
    return RankGroup(sorted(rank.rank for rank in part), host, means, part[0].rank in culprits)
