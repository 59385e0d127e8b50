"""The part of a step that goes into each process group, and into each role."""

import numpy as np

from ..records.report import GroupReport, RoleReport
from ..records.splitting import ROLE_OF_PURPOSE, Role
from ..records.steps import Array, Purpose
from .run import Run
from .totals import Totals


def group_reports(run: Run) -> list[GroupReport]:
    """A report for each process group, sorted by role and ranks. A run of format 1 or 2 has none."""
    reports = []
    for label, by_purpose in run.totals.groups.items():
        if ranks := run.mesh.members.get(label):
            sums = np.sum(list(by_purpose.values()), axis=0) * run.recorded.sum() / len(ranks)
            calls, size, comm_ms, wait_ms = _per_step(run, sums)
            role = run.facts(ranks[0]).groups[label]
            reports.append(
                GroupReport(ranks=ranks, role=role, calls=calls, bytes=size, comm_ms=comm_ms, wait_ms=wait_ms)
            )
    return sorted(reports, key=lambda group: (group.role, group.ranks))


def role_reports(run: Run) -> list[RoleReport]:
    reports = []
    for role, sums in by_role(run, run.totals).items():
        calls, size, comm_ms, wait_ms = _per_step(run, sums)
        reports.append(RoleReport(role=role, calls=calls, bytes=size, comm_ms=comm_ms, wait_ms=wait_ms))
    return sorted(reports, key=lambda one: (one.role == "other", one.role))


def by_role(run: Run, totals: Totals) -> dict[Role, Array]:
    """The sums of GROUP_SUMS. One group may serve several roles, as for both gradients and experts."""
    found: dict[Role, Array] = {}
    for label, by_purpose in totals.groups.items():
        if not (ranks := run.mesh.members.get(label)):
            continue
        for purpose, sums in by_purpose.items():
            role = ROLE_OF_PURPOSE.get(purpose, "other")
            if purpose == Purpose.ACTIVATIONS:
                role = run.facts(ranks[0]).groups[label]
            found[role] = found.get(role, 0) + sums
    return found


def _per_step(run: Run, sums: Array) -> tuple[float, float, float | None, float | None]:
    calls, size, comm_ms, wait_ms = (sums / run.totals.job_steps).round(3).tolist()
    return (calls, size, comm_ms, wait_ms) if run.communication_measured else (calls, size, None, None)
