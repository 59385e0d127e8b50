"""Each process group's members, its role, and its part of a step."""

import re

from ..records.report import GroupReport, Role
from ..records.steps import Purpose
from .run import Run

# DeviceMesh and Megatron describe their groups with these words. The first role that matches counts.
WORDS: dict[Role, str] = {
    "data": "dp ddp fsdp data replicate shard batch",
    "pipeline": "pp pipe pipeline",
    "expert": "ep expert experts",
    "context": "cp context",
    "tensor": "tp tensor",
}
# A group without such a name has the role of most of its bytes.
ROLES: dict[int, Role] = {
    Purpose.GRADIENTS: "data",
    Purpose.PARAMETERS: "data",
    Purpose.ACTIVATIONS: "tensor",
    Purpose.STAGES: "pipeline",
    Purpose.EXPERTS: "expert",
}


def group_reports(run: Run) -> list[GroupReport]:
    """In the order of their roles and ranks. A run of format 1 or 2 has none."""
    members: dict[int, list[int]] = {}
    for rank, facts in sorted(run.meta.ranks.items()):
        for label in facts.groups:
            members.setdefault(label, []).append(rank)
    reports = []
    for label, by_purpose in run.totals.groups.items():
        if ranks := members.get(label):
            moved = dict.fromkeys(ROLES.values(), 0.0)
            for purpose in by_purpose.keys() & ROLES:
                moved[ROLES[purpose]] += by_purpose[purpose][1]
            words = set(re.findall("[a-z]+", run.facts(ranks[0]).groups[label].lower()))
            named = (role for role, names in WORDS.items() if words.intersection(names.split()))
            role = next(named, max(moved, key=moved.__getitem__) if any(moved.values()) else "other")
            per_member = run.recorded.sum() / len(ranks) / run.totals.job_steps
            calls, size, *times = (round(float(one * per_member), 3) for one in sum(by_purpose.values()))  # type: ignore[union-attr]
            comm_ms, wait_ms = times if run.communication_measured else (None, None)
            reports.append(
                GroupReport(ranks=ranks, role=role, calls=calls, bytes=size, comm_ms=comm_ms, wait_ms=wait_ms)
            )
    return sorted(reports, key=lambda group: (group.role, group.ranks))
