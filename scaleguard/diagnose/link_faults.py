"""Says what is wrong with a job's links, in words that come from the same figures as the evidence."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..analyse.run import Run
from ..records import wording
from ..records.phases import COMM
from ..records.report import Bound
from .links import SLOW, Link, SlowLinks, links_of, slow_beside_the_others, speed_of
from .rule import host_name

MAX_CONNECTIONS = 16
# Two hosts have no other link to compare theirs with, but nearly any wired one delivers this.
GIGABIT = 940e6
# Beyond this, one TCP connection is limited by the CPU and not by the card's rating.
MAX_TCP_BITS_PER_S = 10e9
OF_RATING = 0.5
# An RDMA host stands out with this many times the errors, or the waiting for each byte, of the usual one.
STANDS_OUT = 10
MIN_ERRORS, MIN_TICKS_PER_BYTE = 10, 0.1
MIN_RDMA_BYTES = 10 * 2**20
CHECKS = (
    "the cable, the switch port and the negotiated speed (`ethtool`), any traffic shaping, and that the "
    "route takes the fast interface"
)


@dataclass(frozen=True)
class LinkFault:
    saved: float  # the share of comm that would go
    message: str
    fix: str
    hosts: list[str]
    evidence: dict[str, Any]
    bound: Bound | None = None
    is_proven: bool = True  # If False, the fault is only added to the finding on communication.


def link_fault(run: Run, recent: bool) -> LinkFault | None:
    """The fault in the job's links, if any: since warm-up or, if `recent`, in the last seconds."""
    links = links_of(run, recent)
    ends = {end for link in links for end in (link.source, link.target)}
    if len(ends) == 2 and sum(map(len, ends)) == len(run.hosts):
        return _only_link(run, links)
    slow = slow_beside_the_others(run, links)
    return _beside_the_others(run, links, slow) if slow else _rdma(run)


def _beside_the_others(run: Run, links: list[Link], slow: SlowLinks) -> LinkFault:
    if places := slow.places:
        speed = min(speed_of([one for one in slow.links if at in (one.source, one.target)]) for at in places)
        subject = f"The {wording.agree(places, 'link', 'links')} of {_named(run, places)}"
        said = f"{subject} {wording.agree(places, 'delivers')} {_rates(slow.links)}, in and out"
        fix = f"On {_named(run, places)}: check {CHECKS}; or run without that host."
    else:
        places = sorted({end for link in slow.links for end in (link.source, link.target)})
        speed = min(link.bits_per_s for link in slow.links)
        paths = [f"from {_named(run, [one.source])} to {_named(run, [one.target])}" for one in slow.links]
        subject = f"The {wording.agree(paths, 'connection', 'connections')} {wording.listed(paths)}"
        said = f"{subject} {wording.agree(paths, 'delivers')} {_rates(slow.links)}"
        fix = "Check both ends and the switches between them. `scaleguard probe` tests each direction."
    return LinkFault(
        _saved(run, slow.links, slow.likely_bits_per_s),
        f"{said}, while the job's other connections deliver {_rates(slow.others)}.",
        fix,
        [host for place in places for host in place],
        _evidence(links, speed) | {"others_bits_per_s": min(link.bits_per_s for link in slow.others)},
    )


def _only_link(run: Run, links: list[Link]) -> LinkFault | None:
    rated = min(filter(None, (_rating(run, ranks[0]) for ranks in run.hosts.values())), default=0)
    expected = min(rated, MAX_TCP_BITS_PER_S)
    slow = [link for link in links if link.at_best < OF_RATING * expected]
    is_proven, beside = bool(slow), f"although it is rated {wording.rate(rated)}"
    if not is_proven:
        slow, expected = [link for link in links if link.at_best < SLOW * GIGABIT], GIGABIT
        beside = f"where gigabit Ethernet would deliver {wording.rate(GIGABIT)}"
    if not slow:
        return None
    return LinkFault(
        _saved(run, slow, expected),
        f"The link between {_named(run, sorted((slow[0].source, slow[0].target)))} delivers {_rates(slow)}, "
        f"{beside}.",
        f"At both ends, check {CHECKS}.",
        list(run.hosts),
        _evidence(links, speed_of(slow)) | {"expected_bits_per_s": expected},
        None if is_proven else "at least",
        is_proven,
    )


def _rdma(run: Run) -> LinkFault | None:
    counted = {host: run.counters(ranks[0]) for host, ranks in run.hosts.items()}
    sent = {host: counters.rdma_sent_bytes or 0 for host, counters in counted.items()}
    ports = {host: one.rdma for host, one in counted.items() if one.rdma and sent[host] >= MIN_RDMA_BYTES}
    if len(ports) < 2:
        return None
    fix = (
        "Check that host's cables and switch ports (`ibstat`, `iblinkinfo`, `perfquery`), or run without it."
    )
    rates = {host: port.bits_per_s for host, port in ports.items() if port.bits_per_s}
    usual = statistics.median_high(rates.values()) if rates else 0
    if slow := [host for host, rate in rates.items() if rate < SLOW * usual]:
        rate = min(rates.values())
        said = (
            f"An RDMA port of {_named(run, [slow])} runs at {wording.rate(rate)}, and those of the other "
            f"hosts at {wording.rate(usual)}."
        )
        evidence = {"connections": [], "bits_per_s": rate, "others_bits_per_s": usual}
        return LinkFault(1 - rate / usual, said, fix, slow, evidence, "at most")
    errors = {host: float(port.errors) for host, port in ports.items()}
    waits = {host: port.wait_ticks / sent[host] for host, port in ports.items()}
    for name, values, least, what in (
        ("errors", errors, MIN_ERRORS, "count far more link errors"),
        ("wait_ticks_per_byte", waits, MIN_TICKS_PER_BYTE, "wait far longer for their turn to send"),
    ):
        limit = max(least, STANDS_OUT * statistics.median_low(values.values()))
        if hosts := [host for host, value in values.items() if value >= limit]:
            said = f"The RDMA ports of {_named(run, [hosts])} {what} than those of the other hosts."
            evidence = {"connections": [], name: max(values.values())}
            # These counters do not say how much time is lost, so the finding on communication is kept too.
            return LinkFault(1.0, said, fix, hosts, evidence, "at most", is_proven=False)
    return None


def _saved(run: Run, slow: list[Link], bits_per_s: float) -> float:
    """The share of comm that would go if the `slow` links delivered `bits_per_s`."""
    busiest, comm = max(slow, key=lambda link: link.busy_share), run.share(COMM)
    then = busiest.busy_share * min(busiest.bits_per_s / bits_per_s, 1)
    hidden = (run.overlap_ms or 0) * run.reductions_per_step / (run.step_ms or math.inf)
    return max(min(busiest.busy_share - then, comm - max(then - hidden, 0)), 0) / comm


def _rates(links: list[Link]) -> str:
    """ "94 Mbit/s", or "683 Mbit/s to 1.05 Gbit/s"."""
    speeds = [link.bits_per_s for link in links]
    return " to ".join(dict.fromkeys(map(wording.rate, (min(speeds), max(speeds)))))


def _evidence(links: list[Link], bits_per_s: float) -> dict[str, Any]:
    slowest = sorted(links, key=lambda link: link.bits_per_s)[:MAX_CONNECTIONS]
    connections = [
        {"from": one.source[0], "to": one.target[0], "bits_per_s": one.bits_per_s} for one in slowest
    ]
    return {"bits_per_s": bits_per_s, "connections": connections}


def _named(run: Run, places: Iterable[Sequence[str]]) -> str:
    return wording.listed(host_name(run, run.hosts[host][0]) for place in places for host in place)


def _rating(run: Run, rank: int) -> float | None:
    """The rated speed of the interface by which most bytes leave the rank's host."""
    sent = {name: bytes_ for name, bytes_ in run.counters(rank).sent_bytes.items() if name != "lo"}
    busiest = max(sent, key=sent.__getitem__, default=None)
    return next(
        (one.rated_bits_per_s for one in run.facts(rank).machine.interfaces if one.name == busiest), None
    )
