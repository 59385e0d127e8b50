"""How much of its host's cores a rank needs for a step, and what sharing them with other ranks adds."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ..records import wording
from ..records.phases import OWN

if TYPE_CHECKING:
    from .run import Run


@dataclass(frozen=True)
class CoreUse:
    """Times are means for one rank and step."""

    cores: float  # that the ranks of one host share
    busy_ms: float  # in which the training thread computes; 0 on a GPU, where it mostly waits for the device
    threads_ms: float  # on a core, summed over the rank's threads
    workers_ms: float  # on a core, summed over the rank's loader workers
    queued_ms: float = 0.0  # the part of the rank's own time spent waiting for a core that other ranks use

    @property
    def text(self) -> str:
        return f"{self.cores:g} {'core' if self.cores == 1 else 'cores'}"

    def added_ms(self, ranks: int, own_ms: float) -> float:
        """How much longer a step of `own_ms` gets when `ranks` ranks share the cores."""

        def shared_ms(ranks: int) -> float:
            # Ranks compute at the same moments, while loader workers can fill any gap.
            computing_ms = max(ranks * self.threads_ms / self.cores - self.busy_ms, 0)
            return max(computing_ms, ranks * (self.threads_ms + self.workers_ms) / self.cores - own_ms)

        return shared_ms(ranks) - shared_ms(1)

    def scaled(self, factor: float) -> "CoreUse":
        return CoreUse(self.cores, *(factor * ms for ms in (self.busy_ms, self.threads_ms, self.workers_ms)))


def core_use(run: "Run") -> CoreUse | None:
    """The use of the host with the most ranks, or None where the run did not record it."""
    ranks = max(run.hosts.values(), key=len, default=[])
    machines = [run.facts(rank).machine for rank in ranks]
    if not ranks or not run.step_ms or not machines[0].cores:
        return None
    # If the ranks are pinned to different cores, their masks do not show the cores left for more ranks, so
    # the host's count is used.
    pinned = len({machine.cores for machine in machines}) > 1
    allowed = len(frozenset().union(*(wording.cores_in(machine.cores) for machine in machines)))
    cores = float(max(allowed, machines[0].host_cores if pinned else 1))
    if (quota := machines[0].quota_cores) and len({machine.cgroup for machine in machines}) == 1:
        cores = min(cores, max(quota, 0.01))
    counters = [run.counters(rank) for rank in ranks]
    steps = 1000 * sum(one.seconds for one in counters) / run.step_ms
    own_ms, cpu_ms = float(run.phases_ms[ranks][:, OWN].sum(axis=1).mean()), run.column("cpu_ms")
    threads_ms = 1000 * sum(one.cpu_s for one in counters) / steps if steps else 0.0
    workers_ms = 1000 * sum(one.worker_cpu_s for one in counters) / steps if steps else 0.0
    if run.facts(ranks[0]).device.kind != "cpu":
        return CoreUse(cores, 0.0, 0.0, workers_ms)
    busy_ms = min(threads_ms if cpu_ms is None else float(cpu_ms[ranks].mean()), own_ms)
    # The time of other threads is gradient reduction, which is already in comm. So only as many threads count
    # as the rank has for computing.
    threads_ms = float(np.clip(threads_ms, busy_ms, busy_ms * max(machines[0].threads, 1)))
    use = CoreUse(cores, busy_ms, threads_ms, workers_ms)
    queued_ms = float(run.run_queue_share[ranks].mean()) * run.step_ms
    if not any(one.run_queue_s for one in counters):  # This kernel keeps no scheduler statistics.
        queued_ms = own_ms
    return replace(use, queued_ms=min(queued_ms, own_ms - busy_ms, use.added_ms(len(ranks), busy_ms)))
