"""The time of one step, for a workload on given hosts and links."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .workload import Workload

ALL_REDUCE, PARAMETER_SERVER, BYTEPS = SCHEMES = ("all-reduce", "parameter-server", "byteps")

# The ends of a range. They are judgement, not a fit: how far links and machines differ from day to day.
QUICK_LINK, SLOW_LINK, SLOW_LATENCY, SLOW_CHANCE = 1.1, 0.8, 2.0, 2.0
# A host's cores may be hyperthreads, and they share its memory, so together they may give only this share of
# their sum.
SLOW_CORES = 0.6


@dataclass(frozen=True)
class Wire:
    bits_per_s: float  # payload, each way
    latency_ms: float  # of one hop

    def scaled(self, rate: float, latency: float = 1.0) -> "Wire":
        return Wire(self.bits_per_s * rate, self.latency_ms * latency)


@dataclass(frozen=True)
class Network:
    between: Wire
    within: Wire
    # One ring through all ranks, as gloo makes. Otherwise each host reduces first, and the ring is of hosts.
    flat: bool = False
    servers: int | None = None  # None: as many as there are hosts


@dataclass(frozen=True)
class Step:
    own_ms: float
    comm_ms: float
    wait_ms: float
    crowding_ms: float = 0.0  # from sharing a host's cores
    correction_ms: float = 0.0

    @property
    def ms(self) -> float:
        return self.own_ms + max(self.comm_ms + self.wait_ms + self.crowding_ms + self.correction_ms, 0.0)

    @property
    def efficiency(self) -> float:
        return self.own_ms / self.ms


def link_load(scheme: str, hosts: int, servers: int) -> float:
    """How many times the gradients' size the busiest link carries each way, in one reduction."""
    n, k = hosts, servers
    if n == 1:
        return 0.0
    if scheme == BYTEPS:
        k = min(k, n)  # more servers than hosts gain nothing
        return 2 * n * (n - 1) / (n * n + k * n - 2 * k)
    if scheme == PARAMETER_SERVER and k:
        return max(1.0, n / k)
    # Servers that share the workers' hosts load the links as a ring does.
    return 2 * (n - 1) / n


def reduction_cost(network: Network, hosts: Sequence[int], scheme: str) -> tuple[float, float]:
    """What reducing one bucket takes: milliseconds of latency, and milliseconds a byte."""
    ranks, widest, between, within = sum(hosts), max(hosts), network.between, network.within
    if scheme == ALL_REDUCE and network.flat and len(hosts) > 1:
        bits_per_s = min(between.bits_per_s, within.bits_per_s if widest > 1 else math.inf)
        lap_ms = len(hosts) * between.latency_ms + (ranks - len(hosts)) * within.latency_ms
        laps = link_load(ALL_REDUCE, ranks, 0)
        return laps * lap_ms, 8000 * laps / bits_per_s
    servers = len(hosts) if network.servers is None else network.servers
    hops = 2 * (len(hosts) - 1) if scheme == ALL_REDUCE else 2 * (len(hosts) > 1)
    latency_ms = hops * between.latency_ms + 2 * (widest - 1) * within.latency_ms
    s_per_bit = link_load(scheme, len(hosts), servers) / between.bits_per_s
    return latency_ms, 8000 * (s_per_bit + link_load(ALL_REDUCE, widest, 0) / within.bits_per_s)


def reduction_ms(work: Workload, network: Network, hosts: Sequence[int], scheme: str = ALL_REDUCE) -> float:
    """How long a reduction goes on after backward. Buckets queue for the link as backward completes them."""
    latency_ms, ms_per_byte = reduction_cost(network, hosts, scheme)
    left_ms = np.cumsum((work.passes * latency_ms + ms_per_byte * work.buckets)[::-1])[::-1]
    return max(float((left_ms - (1 - work.ready) * work.backward_ms).max()), 0.0)


def predict(work: Workload, network: Network, hosts: Sequence[int], scheme: str = ALL_REDUCE) -> Step:
    ranks = sum(hosts)
    if ranks == 1:
        return Step(work.own_ms, 0.0, 0.0)
    wait_ms = work.slow_ranks_ms(ranks) + work.other_wait_ms
    wait_ms += work.chance_scale * work.spread.chance_wait_ms(ranks)
    comm_ms = reduction_ms(work, network, hosts, scheme) / work.accumulation
    return Step(
        work.own_ms,
        comm_ms + work.other_comm_ms * math.log2(ranks),
        max(wait_ms, 0.0),
        work.cores.added_ms(max(hosts), work.own_ms) if work.cores else 0.0,
        work.correction_ms(ranks),
    )


def extremes(work: Workload, network: Network, hosts: Sequence[int]) -> tuple[float, float]:
    """The step in milliseconds if all that is uncertain goes well, and if it all goes badly."""
    if sum(hosts) == 1:
        return work.own_ms * (1 - work.scatter), work.own_ms * (1 + work.scatter)
    quick = replace(work, chance_scale=work.chance_scale / SLOW_CHANCE)
    slow = replace(work, chance_scale=work.chance_scale * SLOW_CHANCE)
    if work.cores and max(hosts) > work.ranks_per_host:
        slow = replace(slow, cores=replace(work.cores, cores=work.cores.cores * SLOW_CORES))
    if not work.ready_measured:
        # At best all but the last bucket come at once. At worst nothing overlaps.
        quick = replace(quick, ready=np.r_[np.zeros(len(work.ready) - 1), 1.0])
        slow = replace(slow, ready=np.ones(len(work.ready)))
    between, within = network.between, network.within
    fast = replace(network, between=between.scaled(QUICK_LINK), within=within.scaled(QUICK_LINK))
    poor = replace(
        network,
        between=between.scaled(SLOW_LINK, SLOW_LATENCY),
        within=within.scaled(SLOW_LINK, SLOW_LATENCY),
    )
    worst_ms = max(predict(slow, replace(poor, flat=flat), hosts).ms for flat in {True, network.flat})
    usual = predict(work, network, hosts)
    # The links have margins of their own, so the scatter between runs applies to the rest of the step.
    margin_ms = work.scatter * max(usual.ms - usual.comm_ms, usual.own_ms)
    return predict(quick, fast, hosts).ms - margin_ms, max(worst_ms, usual.ms) + margin_ms


def fill_hosts(ranks: int, capacities: Sequence[int]) -> tuple[int, ...]:
    """`ranks` placed on hosts of these sizes, in order. Further hosts are like the last."""
    hosts: list[int] = []
    for capacity in capacities[:-1]:
        if ranks:
            hosts.append(min(capacity, ranks))
            ranks -= hosts[-1]
    full, rest = divmod(ranks, capacities[-1])
    return (*hosts, *[capacities[-1]] * full, *[rest] * bool(rest))
