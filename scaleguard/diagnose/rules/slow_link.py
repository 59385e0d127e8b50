"""A link is slow beside its peers or its rating. For the probe, `probe.findings` raises this rule."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...analyse.run import Run
from ...records import wording
from ...records.phases import COMM
from ...records.report import Bound
from ..evidence import busy_gpu_note
from ..links import SLOW, Link, SlowLinks, links_of, slow_beside_the_others, speed_of
from ..rule import Cause, Rule, Stage, costs, culprits, host_name, timed

MAX_CONNECTIONS = 16
MUCH_SLOWER_NOW = 0.7
# Two hosts have no other link to compare theirs with, but nearly any wired one delivers this.
GIGABIT = 940e6
# Beyond this, one TCP connection is limited by the CPU and not by the card's rating.
MAX_TCP_BITS_PER_S = 10e9
OF_RATING = 0.5
# An RDMA host stands out with this many times the errors, or the waiting for each byte, of the usual one.
STANDS_OUT = 10
MIN_ERRORS, MIN_TICKS_PER_BYTE = 10, 0.1
MIN_RDMA_BYTES = 10 * 2**20


class SlowLink(Rule):
    name = "slow-link"
    stage = Stage.SPECIFIC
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
    fix = (
        "Check the cable, the switch port and the negotiated speed (`ethtool`), any traffic shaping, and "
        "that the route takes the fast interface; or run without that host."
    )
    false_alarms = (
        "Other traffic on the link. Hosts that are meant to be further away, as in another rack. Above some "
        "20 Gbit/s, gloo is limited by the CPU and does not reach the rating in the probe."
    )
    unseen_on_hardware = (
        "NCCL, RDMA, the comparison with a physical interface's rating, and links with a high latency."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        if len(run.hosts) < 2 or not timed(run) or not run.communication_measured or not run.share(COMM):
            return
        links = links_of(run, recent=run.whole is not None)
        ends = {end for link in links for end in (link.source, link.target)}
        if len(ends) == 2 and sum(map(len, ends)) == len(run.hosts):
            yield from _only_link(run, links)
        elif slow := slow_beside_the_others(run, links):
            yield _beside_the_others(run, links, slow)
        else:
            yield from _rdma(run)


def _beside_the_others(run: Run, links: list[Link], slow: SlowLinks) -> Cause:
    saved = _saved(run, slow.links, slow.likely_bits_per_s)
    # Over the whole run, a link that has only lately become slow reads quicker than it is.
    latest = [] if run.whole else links_of(run, recent=True)
    now = slow_beside_the_others(run, latest)
    if now and now.places == slow.places and speed_of(now.links) < MUCH_SLOWER_NOW * speed_of(slow.links):
        links, slow = latest, now
    if slow.places:
        places = slow.places
        speed = min(speed_of([one for one in slow.links if at in (one.source, one.target)]) for at in places)
        said = (
            f"The {wording.agree(places, 'link', 'links')} of {_named(run, places)} "
            f"{wording.agree(places, 'delivers', 'deliver as little as')} {wording.rate(speed)}, in and out"
        )
        fix = f"On {_named(run, places)}: {SlowLink.fix[0].lower()}{SlowLink.fix[1:]}"
    else:
        places = sorted({end for link in slow.links for end in (link.source, link.target)})
        speed = min(link.bits_per_s for link in slow.links)
        paths = [f"from {_named(run, [one.source])} to {_named(run, [one.target])}" for one in slow.links]
        said = (
            f"The {wording.agree(paths, 'connection', 'connections')} {wording.listed(paths)} "
            f"{wording.agree(paths, 'delivers', 'deliver as little as')} {wording.rate(speed)}"
        )
        fix = "Check both ends and the switches between them. `scaleguard probe` tests each direction."
    return _priced(
        run,
        saved,
        f"{said}, while the job's other connections reach {wording.rate(slow.others_bits_per_s)} or more.",
        fix,
        [host for place in places for host in place],
        _evidence(links, speed) | {"others_bits_per_s": slow.others_bits_per_s},
    )


def _only_link(run: Run, links: list[Link]) -> Iterator[Cause]:
    rated = min(filter(None, (_rating(run, ranks[0]) for ranks in run.hosts.values())), default=0)
    expected = min(rated, MAX_TCP_BITS_PER_S)
    slow = [link for link in links if link.at_best < OF_RATING * expected]
    faulty = bool(slow)
    beside = f"although it is rated {wording.rate(rated)}"
    if not faulty:
        slow, expected = [link for link in links if link.at_best < SLOW * GIGABIT], GIGABIT
        beside = f"where gigabit Ethernet would deliver {wording.rate(GIGABIT)}"
    if slow:
        speed, pair = speed_of(slow), _named(run, sorted((slow[0].source, slow[0].target)))
        yield _priced(
            run,
            _saved(run, slow, expected),
            f"The link between {pair} delivers {wording.rate(speed)}, {beside}.",
            "At both ends, check the cable, the switch port and the negotiated speed (`ethtool`), any "
            "traffic shaping, and that the route takes the fast interface.",
            list(run.hosts),
            _evidence(links, speed) | {"expected_bits_per_s": expected},
            bound=None if faulty else "at least",
            is_detail=not faulty,
        )


def _rdma(run: Run) -> Iterator[Cause]:
    counted = {host: run.counters(ranks[0]) for host, ranks in run.hosts.items()}
    sent = {host: counters.rdma_sent_bytes or 0 for host, counters in counted.items()}
    ports = {host: one.rdma for host, one in counted.items() if one.rdma and sent[host] >= MIN_RDMA_BYTES}
    if len(ports) < 2:
        return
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
        yield _priced(run, 1 - rate / usual, said, fix, slow, evidence, bound="at most")
        return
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
            # These counters do not say how much time is lost, so the transfer keeps its own finding.
            yield _priced(run, 1.0, said, fix, hosts, evidence, bound="at most", is_detail=True)
            return


def _saved(run: Run, slow: list[Link], bits_per_s: float) -> float:
    """The share of comm that would go if the `slow` links delivered `bits_per_s`."""
    busiest, comm = max(slow, key=lambda link: link.busy_share), run.share(COMM)
    then = busiest.busy_share * min(busiest.bits_per_s / bits_per_s, 1)
    hidden = (run.overlap_ms or 0) * run.reductions_per_step / (run.step_ms or math.inf)
    return max(min(busiest.busy_share - then, comm - max(then - hidden, 0)), 0) / comm


def _priced(
    run: Run,
    saved: float,
    said: str,
    fix: str,
    hosts: list[str],
    evidence: dict[str, Any],
    bound: Bound | None = None,
    is_detail: bool = False,
) -> Cause:
    rounds = run.rounds
    removed = rounds.phases[..., COMM] * saved
    cost = rounds.price(removed)
    return Cause(
        ranks=culprits(run, (rank for host in hosts for rank in run.hosts[host])),
        phase="comm",
        cost=cost,
        bound=bound,
        message=said if is_detail else f"{said} {costs(run, cost, bound)}{busy_gpu_note(run)}",
        evidence=evidence | {"hosts": hosts[:MAX_CONNECTIONS]},
        fix=fix,
        is_detail=is_detail,
        since_step=1 if is_detail else None,
        removed=None if is_detail else rounds.in_phases(removed, [COMM]),
    )


def _evidence(links: list[Link], bits_per_s: float) -> dict[str, Any]:
    slowest = sorted(links, key=lambda link: link.bits_per_s)[:MAX_CONNECTIONS]
    connections = [
        {"from": one.source[0], "to": one.target[0], "bits_per_s": one.bits_per_s} for one in slowest
    ]
    return {"bits_per_s": bits_per_s, "connections": connections}


def _named(run: Run, places: Iterable[Sequence[str]]) -> str:
    return wording.listed(host_name(run, run.hosts[host][0]) for place in places for host in place)


def _rating(run: Run, rank: int) -> float | None:
    """That of the interface by which most bytes leave the rank's host."""
    sent = {name: bytes_ for name, bytes_ in run.counters(rank).sent_bytes.items() if name != "lo"}
    busiest = max(sent, key=sent.__getitem__, default=None)
    return next(
        (one.rated_bits_per_s for one in run.facts(rank).machine.interfaces if one.name == busiest), None
    )
