"""Groups many ranks into a few rows, by host, with the culprits and outliers kept apart."""

from dataclasses import dataclass

import numpy as np

from ..records import wording
from ..records.phases import OWN, PHASES
from ..records.report import Finding, Report
from ..records.steps import Array

# A rank whose own work differs from the median's by this share of the step would be lost in a host's mean.
OUTLIER_SHARE = 0.05


@dataclass(frozen=True)
class RankGroup:
    ranks: list[int]
    host: str  # or "12 hosts"
    phases_ms: dict[str, float | None]  # means over the ranks
    culprit: bool

    @property
    def name(self) -> str:
        """ "rank 3", "ranks 0-7", or "96 ranks" where they are scattered."""
        scattered = len(wording.spans(self.ranks)) > 2
        return wording.count(len(self.ranks), "rank") if scattered else wording.ranks(self.ranks)


def blamed(report: Report) -> dict[int, Finding]:
    """The culprits of warnings and worse, the worst first, each with its worst finding."""
    culprits: dict[int, Finding] = {}
    for finding in report.findings:
        if finding.severity != "info":
            for rank in finding.ranks:
                culprits.setdefault(rank, finding)
    return culprits


def rank_groups(report: Report, limit: int) -> list[RankGroup]:
    """At most `limit` rows in rank order: by rank, or by host, or the slowest hosts and the rest."""
    culprits = blamed(report)
    hosts = [rank.host for rank in report.ranks]
    # None becomes NaN.
    phases_ms = np.array([[rank.phases_ms[phase] for phase in PHASES] for rank in report.ranks], float)
    if len(hosts) <= limit:
        parts = [[rank] for rank in range(len(hosts))]
    else:
        parts = _fold(hosts, phases_ms, culprits, limit)
    groups = [_group(sorted(part), hosts, phases_ms, part[0] in culprits) for part in parts]
    return sorted(groups, key=lambda group: (hosts[group.ranks[0]] not in (group.host, None), group.ranks[0]))


def _fold(
    hosts: list[str | None], phases_ms: Array, culprits: dict[int, Finding], limit: int
) -> list[list[int]]:
    own = np.nansum(phases_ms[:, OWN], axis=1)
    recorded = own > 0
    excess_ms = np.where(recorded, own - np.median(own[recorded] if recorded.any() else own), 0)
    notable = abs(excess_ms) > OUTLIER_SHARE * np.nansum(phases_ms, axis=1).max()
    outliers = {rank for rank in np.argsort(-abs(excess_ms))[: limit // 4].tolist() if notable[rank]}

    by_kind: dict[tuple[object, ...], list[int]] = {}
    for rank, host in enumerate(hosts):
        finding = culprits.get(rank)
        kind = (finding.rule, finding.phase) if finding else rank if rank in outliers else None
        by_kind.setdefault((host, kind), []).append(rank)
    excesses = excess_ms.tolist()
    parts = sorted(
        by_kind.values(),
        key=lambda part: (
            part[0] not in culprits,
            part[0] not in outliers and hosts[part[0]] is not None,
            -max(excesses[rank] for rank in part),
        ),
    )
    if len(parts) <= limit:
        return parts
    # The rest make one row, or two where there are more culprits than rows.
    kept = limit - 2 if parts[limit - 1][0] in culprits else limit - 1
    rest = [rank for part in parts[kept:] for rank in part]
    sides = ([rank for rank in rest if (rank in culprits) == side] for side in (True, False))
    return parts[:kept] + [side for side in sides if side]


def _group(ranks: list[int], hosts: list[str | None], phases_ms: Array, culprit: bool) -> RankGroup:
    names = {hosts[rank] for rank in ranks}
    values = phases_ms[ranks]
    sums, counts = np.nansum(values, axis=0).tolist(), np.isfinite(values).sum(axis=0).tolist()
    means = {phase: ms / n if n else None for phase, ms, n in zip(PHASES, sums, counts, strict=True)}
    host = f"{len(names)} hosts" if len(names) > 1 else hosts[ranks[0]] or "no records"
    return RankGroup(ranks, host, means, culprit)
