"""Compares the hosts' TCP connections, and works out which host or pair the slow ones point at."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass

from ..analyse.run import Run
from ..records.facts import Connection
from ..records.phases import COMM, WAIT

# A connection is slow if at best it reaches this share of what the others reach at worst.
SLOW = 0.6
# This share is enough where the kernel's own samples of the rates lie this many times apart.
SLOW_IF_CONFIRMED, SAMPLED_APART = 0.8, 3
# Hosts and links within this factor of the slowest are as slow.
ALIKE = 1.15
# The kernel times a connection in ticks of up to this length.
TICK_S = 0.01
MIN_BUSY_S = 25 * TICK_S
# With less than this in each reduction, a connection's time is that of round trips.
MIN_REDUCTION_BYTES = 128 * 1024
# With less than this, a link that may send in bursts reads quicker after a pause than its equals do.
MIN_COMPARED_BYTES = 512 * 1024
# A connection that carries less than this share of what its host's busiest does is no part of the ring.
MAIN_TRAFFIC = 0.25
# While a rank waits for a late peer, the peer's kernel may hold an acknowledgement back for this long.
DELAYED_ACK_MS = 50.0
# At least this share of a connection's busy time is kept, since the overlap with backward is an estimate.
MOSTLY_SENDING = 0.8

Place = tuple[str, ...]  # the names of the hosts on one machine


@dataclass(frozen=True)
class Link:
    """All that one machine sends to another."""

    source: Place
    target: Place
    bits: float
    seconds: float  # that were observed
    busy_s: float
    blocked_s: float  # the part of `busy_s` in which the receiver's buffer was full
    doubtful_s: float  # a further part that may have been spent waiting for a late rank
    sampled_bits_per_s: float
    sharing: int  # how many links there are at the end that has more of them

    @property
    def bits_per_s(self) -> float:
        return self.bits * self.sharing / max(self.busy_s - self.blocked_s, TICK_S)

    @property
    def at_best(self) -> float:
        sure_s = self.busy_s - self.blocked_s - self.doubtful_s
        return self.bits * self.sharing / sure_s if sure_s >= MIN_BUSY_S else math.inf

    @property
    def at_worst(self) -> float:
        return self.bits / (self.busy_s + TICK_S)

    @property
    def busy_share(self) -> float:
        return (self.busy_s - self.blocked_s) / self.seconds


@dataclass(frozen=True)
class SlowLinks:
    links: list[Link]
    places: list[Place]  # those whose own link is at fault; where there are none, only pairs can be named
    others: list[Link]
    likely_bits_per_s: float  # what the slow ones would deliver once mended


def links_of(run: Run, recent: bool) -> list[Link]:
    """The links that carry the job's collectives: since warm-up, or in the last seconds."""
    counters = run.meta.counters
    if not any(own.traffic or own.recent_traffic for own in counters.values()):
        return []
    places = _places(run)
    owners: dict[int, Place | None] = {}
    for rank, place in places.items():
        for address in run.counters(rank).addresses:
            # Containers on different machines may have the same private address.
            owners[address] = place if owners.get(address, place) == place else None
    sent: dict[Place, dict[Place, list[tuple[Connection, int, float]]]] = {}
    for rank, own in counters.items():
        traffic = (own.recent_traffic if recent else None) or own.traffic
        if traffic and traffic.seconds > 0 and rank in places:
            for connection in traffic.connections:
                if (target := owners.get(connection.peer)) and target != places[rank]:
                    parts = sent.setdefault(places[rank], {}).setdefault(target, [])
                    parts.append((connection, rank, traffic.seconds))
    step_s, main = (run.step_ms or 0) / 1000, {}
    least = MIN_REDUCTION_BYTES * (run.reductions_per_step or 1)
    for source, by_target in sent.items():
        rates = {to: sum(one.bytes / seconds for one, _, seconds in parts) for to, parts in by_target.items()}
        for target, rate in rates.items():
            if rate >= MAIN_TRAFFIC * max(rates.values()) and rate * step_s >= least:
                main[source, target] = rate
    sending, receiving = Counter(source for source, _ in main), Counter(target for _, target in main)
    links = []
    for (source, target), rate in main.items():
        busiest, rank, seconds = max(sent[source][target], key=lambda part: part[0].bytes)
        waiting_s = min(float(run.phases_ms[rank, WAIT]), DELAYED_ACK_MS) / 1000 * seconds / step_s
        longest_s = math.inf
        if run.overlap_ms is not None and not recent:  # No transfer outlasts the collectives that it is for.
            under_way_ms = run.phases_ms[rank, [COMM, WAIT]].sum() + run.overlap_ms * run.reductions_per_step
            longest_s = max(float(under_way_ms) / 1000 * seconds / step_s, MOSTLY_SENDING * busiest.busy_s)
        links.append(
            Link(
                source=source,
                target=target,
                bits=8 * rate * seconds,
                seconds=seconds,
                busy_s=min(busiest.busy_s, longest_s),
                blocked_s=busiest.blocked_s,
                doubtful_s=max(waiting_s - busiest.blocked_s, 0),
                sampled_bits_per_s=busiest.sampled_bits_per_s,
                sharing=max(sending[source], receiving[target]),
            )
        )
    return links


def slow_beside_the_others(run: Run, links: list[Link]) -> SlowLinks | None:
    step_s = (run.step_ms or 0) / 1000 / (run.reductions_per_step or 1)
    links = [link for link in links if link.bits / 8 / link.seconds * step_s >= MIN_COMPARED_BYTES]
    return (_slow_hosts(links) or _slow_pairs(links)) if links else None


def _slow_hosts(links: list[Link]) -> SlowLinks | None:
    """Finds the slowest hosts, if they are clearly slower than the rest.

    A host's speed is that of its quicker direction. Only the slowest hosts delay the job.
    """
    touching: dict[Place, list[Link]] = {}
    for link in links:
        for end in (link.source, link.target):
            touching.setdefault(end, []).append(link)
    both_ways = {link.source for link in links} & {link.target for link in links}
    if not (speeds := {place: speed_of(touching[place]) for place in sorted(both_ways)}):
        return None
    slowest = min(speeds, key=speeds.__getitem__)
    suspects = {place for place, speed in speeds.items() if speed <= ALIKE * speeds[slowest]}
    # A slow host's neighbour idles on its other link, which can then read as slow too. The kernel's rate
    # samples show that link's real speed.
    sampled = {place: _sampled_speed(touching[place], suspects) for place in suspects}
    if least := min(sampled.values()):
        suspects = {place for place in suspects if sampled[place] < SAMPLED_APART * least}
        slowest = min(suspects, key=speeds.__getitem__)
    slow = [link for link in links if link.source in suspects or link.target in suspects]
    others = [link for link in links if link.source not in suspects and link.target not in suspects]
    # A healthy host between two slow ones has only slow links too, so a host is blamed only if one of its
    # neighbours is healthy.
    blamed = {
        end
        for link in slow
        for end in (link.source, link.target)
        if not {link.source, link.target} <= suspects
    }
    return _compared(slow, others, max(link.at_best for link in touching[slowest]), sorted(blamed & suspects))


def _sampled_speed(links: list[Link], suspects: set[Place]) -> float:
    """The highest sampled rate on `links`, leaving out those between two suspects if there are others.

    Such a link cannot tell the two apart, and a burst sampled on it would hide the rates that can.
    """
    own = [link for link in links if not {link.source, link.target} <= suspects]
    return max(link.sampled_bits_per_s for link in own or links)


def _slow_pairs(links: list[Link]) -> SlowLinks | None:
    slowest = min(links, key=lambda link: link.bits_per_s)
    slow = [link for link in links if link.bits_per_s <= ALIKE * slowest.bits_per_s]
    others = [link for link in links if link.bits_per_s > ALIKE * slowest.bits_per_s]
    # One direction is less evidence than two, so it must stand out from all the rest.
    apart = all(SLOW * link.bits_per_s > slowest.at_best for link in others)
    return _compared(slow, others, slowest.at_best, []) if apart else None


def _compared(slow: list[Link], others: list[Link], at_best: float, places: list[Place]) -> SlowLinks | None:
    if not others:
        return None
    # Links that share a host divide its bandwidth, so the others' rate is scaled up, but only by the least
    # sharing that any link has.
    sharing = min(link.sharing for link in (*slow, *others))
    usual = statistics.median_high(link.at_worst for link in others) * sharing
    # Behind a slow link the others idle, and their delayed acknowledgements then count as busy time.
    sampled = min(link.sampled_bits_per_s for link in others)
    confirmed = sampled >= SAMPLED_APART * max(at_best, min(link.sampled_bits_per_s for link in slow))
    if at_best >= (SLOW_IF_CONFIRMED if confirmed else SLOW) * usual:
        return None
    return SlowLinks(slow, places, others, max(usual, sampled))


def speed_of(links: list[Link]) -> float:
    """The speed of a physical link that all of `links` pass through.

    It is the highest rate among the least shared of them, since waiting can only make a rate read too low.
    """
    sharing = min(link.sharing for link in links)
    return max(link.bits_per_s for link in links if link.sharing == sharing)


def _places(run: Run) -> dict[int, Place]:
    """By rank, the hosts that share its network link.

    Pods on one machine share its link, unless the whole job runs on that machine.
    """
    machines: dict[str, list[str]] = {}
    for host, ranks in run.hosts.items():
        machines.setdefault(run.facts(ranks[0]).machine.kernel_id or host, []).append(host)
    places = map(tuple, machines.values()) if len(machines) > 1 else ((host,) for host in run.hosts)
    return {rank: place for place in places for host in place for rank in run.hosts[host]}
