"""Finds the hosts that were at fault in an attempt, and in several."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..diagnose.catalogue import rule_of
from ..records.launch import CUDA_ERROR, DIED, LOST_PEER
from .attempt import Attempt

# A device, a driver or a disk raises these. Any other exception is the program's own.
MACHINES_ERRORS = (CUDA_ERROR, "AcceleratorError", "OSError", "RuntimeError")
# In these kinds of hang a rank is stuck by itself. In the others, the program made the ranks diverge.
OWN_HANGS = ("stuck-rank", "silent")
RAISED, HUNG = "raised", "hung"


def hosts_at_fault(attempt: Attempt) -> dict[str, str]:
    """By host, what it is blamed for."""
    faults: dict[str, str] = {}
    for ranks, what in _endings(attempt):
        if len(ranks) < attempt.meta.world_size:
            faults = dict.fromkeys(attempt.hosts_of(ranks), what) | faults
    for finding in attempt.findings:
        if finding.severity != "info" and rule_of(finding).may_be_the_host:
            # A host counts as slow only if the attempt has other hosts that are not.
            hosts = attempt.hosts_of(finding.ranks)
            faults = dict.fromkeys(hosts if hosts != attempt.hosts else (), finding.rule) | faults
    return dict(sorted(faults.items()))


def suspect_hosts(job: Sequence[Attempt], faults: Sequence[dict[str, str]]) -> list[str]:
    """The hosts that were at fault more than once.

    `faults` are those of each attempt. A job that has only ever had one host, and no scheduler to give it
    another, has no suspect.
    """
    is_scheduled = any({"SLURM_JOB_ID", "KUBERNETES"} & attempt.facts.launcher.keys() for attempt in job)
    if len(set[str]().union(*(attempt.hosts for attempt in job))) < 2 and not is_scheduled:
        return []
    # A crash or a hang that comes back at the same step is the program's or its data's, and counts once.
    occasions = {
        (host, what, attempt.last_count if what in (RAISED, HUNG) and attempt.last_count else attempt.path)
        for attempt, own in zip(job, faults, strict=True)
        for host, what in own.items()
    }
    counts = Counter(host for host, *_ in occasions)
    return sorted(host for host, count in counts.items() if count > 1)


def _endings(attempt: Attempt) -> Iterator[tuple[Sequence[int], str]]:
    if attempt.state() == "hung":
        if attempt.hang and attempt.hang.evidence.get("kind") in OWN_HANGS:
            yield attempt.hang.ranks, HUNG
    elif attempt.how in MACHINES_ERRORS:
        yield attempt.meta.endings[0].ranks, RAISED
    elif attempt.how == DIED and _is_surely_first(attempt):
        yield attempt.meta.endings[0].ranks, "died"


def _is_surely_first(attempt: Attempt) -> bool:
    """Whether the rank that was seen to die first really was the first.

    Only deaths on rank 0's machine are seen, and a launcher ends those ranks after a death elsewhere too. So
    on several machines, such a death counts only if all the others are known to have outlived it.
    """
    ranks = attempt.meta.ranks
    machines = {rank: facts.machine.kernel_id or facts.host for rank, facts in ranks.items()}
    dead = {machines.get(rank) for rank in attempt.meta.endings[0].ranks}
    lived = {machines.get(rank) for one in attempt.meta.endings if one.how == LOST_PEER for rank in one.ranks}
    return machines.get(0) not in dead or set(machines.values()) <= dead | lived
