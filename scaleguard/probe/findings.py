"""Turns the probe's measurements into findings and a verdict."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_high
from typing import Any

from msgspec.structs import replace

from ..diagnose.rules.timing.slow_link import SlowLink
from ..diagnose.rules.timing.straggler import Straggler
from ..records import wording
from ..records.links import DeviceSpeed, Link, ProbedHost, ProbeResult
from ..records.report import SEVERITIES, Finding, Severity

# Equal links read within a tenth of each other, so this share of the peers' rate is no accident.
SLOW_SHARE = 0.7
# Faster than this, gloo is limited by the CPUs, and equal links read up to twice each other.
CPU_BOUND_BITS_PER_S, CPU_BOUND_SLOW_SHARE = 2.5e9, 0.33
CRITICAL_SHARE = 0.25
# Framing takes only 6% of a link's rated speed, so delivering less than this share is a fault.
RATED_SHARE = 0.5
# A latency counts from this many times its peers', and only above what a busy scheduler can add.
SLOW_LATENCY_FACTOR, MIN_SLOW_LATENCY_US = 10.0, 2000.0
# Several streams must be this much faster than one to be worth a note.
STREAMS_GAIN = 1.5
# Healthy GPUs of one model differ by up to a tenth, CPU cores by more: clocks, and busy sibling threads.
SLOW_GPU_SHARE, SLOW_CPU_SHARE = 0.8, 0.6


@dataclass(frozen=True)
class _Fault:
    ranks: Sequence[int]
    links: Sequence[Link]
    share: float  # of what it should deliver
    message: str
    evidence: dict[str, Any]
    fix: str = SlowLink.fix


def judge(result: ProbeResult) -> ProbeResult:
    """`result` with its findings, notes and verdict."""
    findings = [
        Finding(
            rule=SlowLink.name,
            severity=_severity(fault.share),
            ranks=sorted(fault.ranks) if len(fault.ranks) < result.world_size else [],
            phase="comm",
            message=fault.message,
            evidence=fault.evidence,
            fix=fault.fix,
        )
        for fault in sorted(_faults(result), key=lambda fault: fault.share)
    ]
    findings += _device_findings(result)
    findings.sort(key=lambda finding: -SEVERITIES.index(finding.severity))
    notes = [*result.notes, *_notes(result)]
    return replace(result, findings=findings, notes=notes, verdict=_verdict(result, findings))


def suspect_pairs(result: ProbeResult) -> set[tuple[int, int]]:
    return {link.ranks for fault in _faults(result) for link in fault.links}


def slow_devices(devices: Sequence[DeviceSpeed]) -> list[DeviceSpeed]:
    usual = median_high([device.gflops for device in devices] or [0.0])
    return [d for d in devices if d.gflops < usual * (SLOW_CPU_SHARE if d.name == "cpu" else SLOW_GPU_SHARE)]


def _faults(result: ProbeResult) -> Iterator[_Fault]:
    """Yields each fault once, since a link that has been blamed is not looked at again."""
    host_of = {rank: host for host in result.hosts for rank in host.ranks}
    links = [link for link in result.links if not link.local]
    # Containers on one machine have no cable between them, so they are no measure for the links that do.
    links = [link for link in links if len({host_of[rank].machine for rank in link.ranks}) > 1] or links
    for find in (_slow_rates, _slow_latencies, _below_rating):
        for fault in list(find(result, host_of, links)):
            blamed = {link.ranks for link in fault.links}
            links = [link for link in links if link.ranks not in blamed]
            yield fault
    yield from _slow_within_hosts(result, host_of)


def _outliers(
    result: ProbeResult,
    links: Sequence[Link],
    speed: Callable[[Link], float],
    slow: Callable[[float, float], bool],
) -> Iterator[tuple[ProbedHost | None, list[Link], Link, Link]]:
    """Slow hosts, then slow pairs of the other hosts: the host, its links, its best link and a usual one."""

    def usual(among: Sequence[Link]) -> Link:
        return sorted(among, key=speed)[len(among) // 2]

    if not links:
        return
    own = _links_by_host(result, links)
    # A slow peer cannot hold back a host's best link, so that one tells how fast the host itself is.
    best = {first: max(of_host, key=speed) for first, of_host in own.items()}
    left, peer = list(links), usual(list(best.values()))
    for host in result.hosts:
        if (first := host.ranks[0]) in best and slow(speed(best[first]), speed(peer)):
            left = [link for link in left if link not in own[first]]
            yield host, own[first], best[first], peer
    peer = usual(left or links)
    for link in left:
        if slow(speed(link), speed(peer)):
            yield None, [link], link, peer


def _slow_rates(
    result: ProbeResult, host_of: dict[int, ProbedHost], links: Sequence[Link]
) -> Iterator[_Fault]:
    def slow(bits_per_s: float, usual: float) -> bool:
        cpu_bound = result.backend == "gloo" and usual > CPU_BOUND_BITS_PER_S
        return bits_per_s < usual * (CPU_BOUND_SLOW_SHARE if cpu_bound else SLOW_SHARE)

    for host, own, best, peer in _outliers(result, links, lambda link: link.bits_per_s, slow):
        rate, usual = wording.rate(best.bits_per_s), wording.rate(peer.bits_per_s)
        if host:
            message = f"{_who([host])} reaches no other host faster than {rate}; its peers reach {usual}."
            message += f" Its interface {_rating(host)}." if host.rated_bits_per_s else ""
        else:
            message = f"{_between(best, host_of)} carries {rate}, while the other links carry {usual}."
        evidence = {"bits_per_s": best.bits_per_s, "peers_bits_per_s": peer.bits_per_s}
        yield _Fault(
            host.ranks if host else best.ranks,
            own,
            best.bits_per_s / peer.bits_per_s,
            f"{message} Gradients move at the pace of the slowest link.",
            {"kind": "host" if host else "pair", **evidence},
        )


def _slow_latencies(
    result: ProbeResult, host_of: dict[int, ProbedHost], links: Sequence[Link]
) -> Iterator[_Fault]:
    def slow(minus_us: float, usual_minus_us: float) -> bool:
        return -minus_us > max(-usual_minus_us * SLOW_LATENCY_FACTOR, MIN_SLOW_LATENCY_US)

    for host, own, best, peer in _outliers(result, links, lambda link: -link.latency_us, slow):
        subject = (
            f"{_who([host])} has a latency to every host"
            if host
            else f"{_between(best, host_of)} has a latency"
        )
        yield _Fault(
            host.ranks if host else best.ranks,
            own,
            RATED_SHARE,  # what latency costs depends on the model, so it is never graded critical
            f"{subject} of {best.latency_us:,.0f} us or more; other links have {peer.latency_us:,.0f} us.",
            {"kind": "latency", "latency_us": best.latency_us, "peers_latency_us": peer.latency_us},
            "Place the hosts in one zone or rack, and check the route between them (`traceroute`).",
        )


def _below_rating(
    result: ProbeResult, host_of: dict[int, ProbedHost], links: Sequence[Link]
) -> Iterator[_Fault]:
    own = _links_by_host(result, links)
    rated = [host for host in result.hosts if host.rated_bits_per_s and host.ranks[0] in own]

    def share(link: Link) -> float:
        """The link's rate as a share of the lower rating of its two ends."""
        return link.bits_per_s / min(rating for r in link.ranks if (rating := host_of[r].rated_bits_per_s))

    if slow := [host for host in rated if max(map(share, own[host.ranks[0]])) < RATED_SHARE]:
        blamed = [link for host in slow for link in own[host.ranks[0]]]
        best, fix = max(blamed, key=share), SlowLink.fix
        rating = best.bits_per_s / share(best)
        names = wording.listed(dict.fromkeys(str(host.interface) for host in slow))
        message = (
            f"{_who(slow)} {wording.agree(slow, 'gets')} at most {wording.rate(best.bits_per_s)} from "
            f"{names}, rated {wording.rate(rating)}."
        )
        if (several := best.several_streams_bits_per_s or 0) >= RATED_SHARE * rating:
            message += (
                f" {result.streams} streams together get {wording.rate(several)}, so the wire is sound."
            )
            fix = _more_streams(result)
        evidence = {"kind": "rating", "bits_per_s": best.bits_per_s, "rated_bits_per_s": round(rating)}
        reached = max(best.bits_per_s, several) / rating
        yield _Fault([rank for host in slow for rank in host.ranks], blamed, reached, message, evidence, fix)
    elif len(rated) == len(result.hosts) == 2:
        # Two hosts have one link and so no peers, but their ratings can still differ.
        low, high = sorted(rated, key=lambda host: host.rated_bits_per_s or 0)
        if (ratio := (low.rated_bits_per_s or 0) / (high.rated_bits_per_s or 1)) < RATED_SHARE:
            message = (
                f"{_who([low])} holds the link to {wording.rate(links[0].bits_per_s)}: its interface "
                f"{_rating(low)}, while on {high.name}, {_rating(high)}."
            )
            evidence = {
                "kind": "host",
                "bits_per_s": links[0].bits_per_s,
                "rated_bits_per_s": low.rated_bits_per_s,
            }
            yield _Fault(low.ranks, links, ratio, message, evidence)


def _slow_within_hosts(result: ProbeResult, host_of: dict[int, ProbedHost]) -> Iterator[_Fault]:
    """Finds slow links within a host.

    GPUs are wired unequally by design, so a pair is compared only with the same pair on other hosts.
    """
    if result.backend == "gloo":  # gloo copies memory, and has no link within a host to blame.
        return
    alike: dict[tuple[int, ...], list[Link]] = {}
    for link in (link for link in result.links if link.local):
        ranks = host_of[link.ranks[0]].ranks
        alike.setdefault((len(ranks), *map(ranks.index, link.ranks)), []).append(link)
    slow: dict[str, list[tuple[Link, float]]] = {}
    for links in alike.values():
        usual = median_high(link.bits_per_s for link in links)
        for link in (link for link in links if link.bits_per_s < SLOW_SHARE * usual):
            slow.setdefault(host_of[link.ranks[0]].name, []).append((link, usual))
    for name, found in slow.items():
        links = [link for link, _ in found]
        worst, usual = min(found, key=lambda item: item[0].bits_per_s / item[1])
        ends = [set(link.ranks) for link in links]
        ranks = sorted(set.intersection(*ends) or set.union(*ends))
        yield _Fault(
            ranks,
            links,
            worst.bits_per_s / usual,
            f"Within {name}, {wording.count(len(links), 'link')} of {wording.ranks(ranks)} "
            f"{wording.agree(links, 'carries', 'carry')} as little as {wording.rate(worst.bits_per_s)}; "
            f"on other hosts the same pair carries {wording.rate(usual)}.",
            {"kind": "local", "bits_per_s": worst.bits_per_s, "peers_bits_per_s": usual},
            "Compare `nvidia-smi topo -m`, `nvidia-smi nvlink -s` and the PCIe width with another host's.",
        )


def _device_findings(result: ProbeResult) -> list[Finding]:
    if not (slow := slow_devices(result.devices)):
        return []
    ranks, usual = [device.rank for device in slow], median_high(device.gflops for device in result.devices)
    hosts = wording.listed(host.name for host in result.hosts if set(host.ranks) & set(ranks))
    worst = min(slow, key=lambda device: device.gflops)
    return [
        Finding(
            rule=Straggler.name,
            severity=_severity(worst.gflops / usual),
            ranks=ranks,
            message=f"{wording.sentence(wording.ranks(ranks))} ({hosts}) {wording.agree(ranks, 'computes')} "
            f"only {worst.gflops:,.0f} GFLOP/s on {worst.name} in the best of several tests; the other ranks "
            f"reach {usual:,.0f}.",
            evidence={"gflops": worst.gflops, "peers_gflops": usual},
            fix="Check that device for other processes, throttling and CPU limits, or run without it.",
        )
    ]


def _notes(result: ProbeResult) -> Iterator[str]:
    between = [link for link in result.links if not link.local]
    gains = [(link.several_streams_bits_per_s or 0) / link.bits_per_s for link in between]
    if gains and (gain := median_high(gains)) >= STREAMS_GAIN:
        yield f"{result.streams} streams carry {gain:.1f} times as much as one. {_more_streams(result)}"
    if result.sampled:
        yield "The pairs were sampled. A slow host shows, but a single slow pair can be missed."
    if len(between) == 1 and not any(host.rated_bits_per_s for host in result.hosts):
        yield "One link has no peers to be judged by, and neither host has a rated physical interface."


def _verdict(result: ProbeResult, findings: Sequence[Finding]) -> str:
    if result.all_reduce is None:
        return "one process has no links. Start the probe on every rank, like a training script."
    pace = f"All-reduce runs at {wording.rate(result.all_reduce.bus_bits_per_s)}."
    if not findings:
        return f"no link or device is slow beside its peers. {pace}"
    first, more = findings[0], len(findings) - 1
    what = "link" if first.rule == SlowLink.name else "device"
    where = f"at {wording.ranks(first.ranks)}" if first.ranks else "on every host"
    return f"slow {what} {where}{f' ({more} more below)' if more else ''}. {pace}"


def _links_by_host(result: ProbeResult, links: Sequence[Link]) -> dict[int, list[Link]]:
    """The links of each host, keyed by the host's first rank."""
    first_of = {rank: host.ranks[0] for host in result.hosts for rank in host.ranks}
    own: dict[int, list[Link]] = {}
    for link in links:
        for rank in link.ranks:
            own.setdefault(first_of[rank], []).append(link)
    return own


def _severity(share: float) -> Severity:
    return "critical" if share < CRITICAL_SHARE else "warning"


def _who(hosts: Sequence[ProbedHost]) -> str:
    ranks = wording.ranks([rank for host in hosts for rank in host.ranks])
    return f"{'Host' if len(hosts) == 1 else 'Hosts'} {wording.listed(host.name for host in hosts)} ({ranks})"


def _between(link: Link, host_of: dict[int, ProbedHost]) -> str:
    return "The link between " + " and ".join(f"rank {rank} ({host_of[rank].name})" for rank in link.ranks)


def _rating(host: ProbedHost) -> str:
    return f"{host.interface} is rated {wording.rate(host.rated_bits_per_s or 0)}"


def _more_streams(result: ProbeResult) -> str:
    if result.backend == "nccl":
        return "Raise NCCL_SOCKET_NTHREADS and NCCL_NSOCKS_PERTHREAD, or TCP's buffers."
    return "Name the interface several times in GLOO_SOCKET_IFNAME (eth0,eth0), or raise TCP's buffers."
