"""Lays the ranks out as a grid, in which a slow host, stage or group is a row, a column or a block."""

from dataclasses import dataclass

import numpy as np

from ..records import wording
from ..records.phases import OWN, PHASES
from ..records.report import Report
from ..records.steps import Array

# The scale reaches at least this share of a step, so that a healthy run's jitter stays pale.
MIN_SCALE_SHARE = 0.25
NO_RANK = -1
ROLES_TITLE = "Collectives in a mean rank's step, by role"
ROLE_COLUMNS = ["calls", "size", "comm ms", "wait ms"]


@dataclass(frozen=True)
class Grid:
    """The ranks in rows and columns, with at least as many columns as rows."""

    title: str
    ranks: Array  # [row, column], with NO_RANK where a host has fewer than another
    rows: list[str]
    columns: list[str]
    own_ms: Array  # by rank: the time outside comm and wait
    least_ms: float  # These are the two ends of the scale.
    most_ms: float


def grid_of(report: Report) -> Grid | None:
    """The ranks as a grid, or None where a grid would add nothing.

    A split model is laid out by replica and part, and a data-parallel job on several hosts by host.
    """
    mesh, hosts = report.mesh, dict[str, list[int]]()
    for one in report.ranks:
        hosts.setdefault(one.host or "no records", []).append(one.rank)
    if not mesh or not report.step_ms:
        return None
    if mesh.replicas and len(mesh.replicas[0]) > 1:
        lines, rows = mesh.replicas, [f"replica {at}" for at in range(len(mesh.replicas))]
        width = len(lines[0]) // (len(mesh.stages) or 1)
        stages = [f"stage {at}" for at in range(len(mesh.stages))] or [""]
        parts = [f"part {at}" for at in range(width)] if width > 1 else [""]
        columns = [", ".join(filter(None, (stage, part))) for stage in stages for part in parts]
    elif 1 < len(hosts) < report.world_size or len(mesh.sizes) > 1:
        lines, rows = list(hosts.values()), list(hosts)
        columns = [f"local rank {at}" for at in range(max(map(len, lines)))]
    else:
        return None
    ranks = np.array([line + [NO_RANK] * (len(columns) - len(line)) for line in lines])
    if len(rows) > len(columns):
        ranks, rows, columns = ranks.T, columns, rows
    own_ms = np.array([sum(one.phases_ms[PHASES[phase]] or 0 for phase in OWN) for one in report.ranks])
    own_ms[own_ms == 0] = np.nan
    least_ms = float(np.nanmin(own_ms))
    most_ms = max(float(np.nanmax(own_ms)), least_ms + MIN_SCALE_SHARE * report.step_ms)
    return Grid(mesh.name, ranks, rows, columns, own_ms, least_ms, most_ms)


def role_rows(report: Report) -> list[list[str]]:
    """Table rows of the collectives by role. Plain data parallelism gets none, as its phases suffice."""
    rows = [
        [one.role, f"{one.calls:,.3g}" if one.calls < 100 else f"{one.calls:,.0f}", wording.size(one.bytes)]
        + ["-" if ms is None else f"{ms:,.1f}" for ms in (one.comm_ms, one.wait_ms)]
        for one in report.roles
    ]
    return rows if any(one.role not in ("data", "other") for one in report.roles) else []
