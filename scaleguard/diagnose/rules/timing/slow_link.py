"""Reports a link that is slower than its peers or its rating. `probe.findings` also uses this rule."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.phases import COMM
from ...evidence import busy_gpu_note
from ...link_faults import CHECKS, MAX_CONNECTIONS, LinkFault, link_fault
from ...model.claims import Claim, Label, Loss, Symptom, means_of
from ...rule import Rule, Stage, culprits

# A link is judged by the last seconds if its speed in them is below this share of its speed over the run.
MUCH_SLOWER_NOW = 0.7


class SlowLink(Rule):
    name = "slow-link"
    may_be_the_host = True
    stage = Stage.COUNTED
    detects = (
        "A host or a pair whose link is slow beside its peers. In a training run this comes from the "
        "kernel's counters on the job's own sockets, and for RDMA from the ports' rates, errors and waiting. "
        "Equally slow links blame nobody. The link of only two hosts is held against its rating, or else "
        "against gigabit Ethernet. `scaleguard probe` measures every pair, and also finds a link that "
        "delivers under half of its physical interface's rated speed. A host is named, as its ranks, where "
        "all its links are slow."
    )
    matters = (
        "An all-reduce goes at the pace of its slowest link, and every rank looks equally busy meanwhile."
    )
    fix = f"Check {CHECKS}; or run without that host."
    false_alarms = (
        "Other traffic on the link. Hosts that are meant to be further away, as in another rack. Above some "
        "20 Gbit/s, gloo is limited by the CPU and does not reach the rating in the probe."
    )
    unseen_on_hardware = (
        "NCCL, RDMA, the comparison with a physical interface's rating, and links with a high latency."
    )

    def check(self, run: Run) -> Iterator[Claim | Symptom]:
        if len(run.hosts) < 2 or not run.communication_measured or not run.share(COMM):
            return
        rounds, last = run.rounds, run.rounds.stretches[-1]
        fault, now = link_fault(run, recent=False), link_fault(run.part(last), recent=True)
        saved = np.full(len(rounds), fault.saved if fault else 0.0)
        # Over the whole run, a link that has only lately become slow reads quicker than it is.
        if now and (_speed(now) < MUCH_SLOWER_NOW * _speed(fault) if fault else last.start > 0):
            fault, saved[last] = now, now.saved
        if fault:
            ms, label = rounds.phases[..., COMM] * saved[:, None], partial(_label, fault)
            if fault.is_proven:
                yield Claim({COMM: ms}, label)
            else:
                yield Symptom(lost_ms=rounds.gain_ms(ms), grown_ms=means_of(rounds, {COMM: ms}), label=label)


def _speed(fault: LinkFault) -> float:
    return float(fault.evidence.get("bits_per_s", 0))


def _label(fault: LinkFault, loss: Loss) -> Label:
    run, comm_ms = loss.run, float(loss.measured.means[:, COMM].mean())
    spared, whole = wording.milliseconds(min(loss.step_ms, comm_ms)), wording.milliseconds(comm_ms)
    share = f" It accounts for {fault.bound or 'about'} {spared} of the {whole} of comm in a step."
    return Label(
        ranks=culprits(run, (rank for host in fault.hosts for rank in run.hosts[host])),
        phase="comm",
        bound=fault.bound,
        message=fault.message + share * (not loss.is_explained),
        details=[busy_gpu_note(run) * (not loss.is_explained)],
        evidence=fault.evidence | {"hosts": fault.hosts[:MAX_CONNECTIONS], "comm_ms": comm_ms},
        fix=fault.fix,
    )
