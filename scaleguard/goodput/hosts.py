"""Finds the hosts that were at fault in an attempt, and in several."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ..diagnose.catalogue import rule_of
from ..records.launch import DIED, LOST_PEER
from .attempt import Attempt

# A device, a driver or a disk raises these. Any other exception is the program's own.
MACHINES_ERRORS = ("a CUDA error", "AcceleratorError", "OSError", "RuntimeError")
# In these kinds of hang a rank stands still by itself. In the others, the program has sent it another way.
OWN_HANGS = ("stuck-rank", "silent")


def hosts_at_fault(attempt: Attempt) -> dict[str, str]:
    """By host, what it is blamed for. A pod is called by the machine under it, where that is known."""
    faults: dict[str, str] = {}
    everywhere = _hosts(attempt, attempt.meta.ranks)
    for ranks, what in _endings(attempt):
        if len(ranks) < attempt.meta.world_size:
            faults = dict.fromkeys(_hosts(attempt, ranks), what) | faults
    for finding in attempt.findings:
        if finding.severity != "info" and rule_of(finding).may_be_the_host:
            # A host is slow only beside another.
            hosts = _hosts(attempt, finding.ranks)
            faults = dict.fromkeys(hosts if hosts != everywhere else (), finding.rule) | faults
    return dict(sorted(faults.items()))


def suspect_hosts(job: Sequence[Attempt]) -> list[str]:
    """A crash or a hang that comes back at the same step is the program's or its data's, and counts once.

    A job that has only ever had one host, and no scheduler to give it another, has no suspect.
    """
    is_scheduled = any({"SLURM_JOB_ID", "KUBERNETES"} & attempt.facts.launcher.keys() for attempt in job)
    if (
        len({host for attempt in job for host in _hosts(attempt, attempt.meta.ranks)}) < 2
        and not is_scheduled
    ):
        return []
    faults = {
        (host, what, attempt.last_count if is_exact and attempt.last_count else attempt.path)
        for attempt in job
        for host, what in hosts_at_fault(attempt).items()
        for is_exact in [what in ("raised", "hung")]
    }
    counts = Counter(host for host, *_ in faults)
    return sorted(host for host, count in counts.items() if count > 1)


def _endings(attempt: Attempt) -> Iterator[tuple[Sequence[int], str]]:
    if attempt.state() == "hung":
        if attempt.hang and attempt.hang.evidence.get("kind") in OWN_HANGS:
            yield attempt.hang.ranks, "hung"
    elif attempt.how in MACHINES_ERRORS:
        yield attempt.meta.endings[0].ranks, "raised"
    elif attempt.how == DIED and _is_surely_first(attempt):
        yield attempt.meta.endings[0].ranks, "died"


def _is_surely_first(attempt: Attempt) -> bool:
    """Only deaths on rank 0's machine are seen, and a launcher ends those ranks after a death elsewhere too.

    So on several machines, such a death counts only if all the others are known to have outlived it.
    """
    ranks = attempt.meta.ranks
    machines = {rank: facts.machine.kernel_id or facts.host for rank, facts in ranks.items()}
    dead = {machines.get(rank) for rank in attempt.meta.endings[0].ranks}
    lived = {machines.get(rank) for one in attempt.meta.endings if one.how == LOST_PEER for rank in one.ranks}
    return machines.get(0) not in dead or set(machines.values()) <= dead | lived


def _hosts(attempt: Attempt, ranks: Iterable[int]) -> set[str]:
    known = (attempt.meta.ranks[rank] for rank in ranks if rank in attempt.meta.ranks)
    return {facts.node or facts.host for facts in known} - {""}
