"""Who is blamed for which measurements, and the look-alikes that blame nobody."""

import io
from itertools import combinations

import pytest
from msgspec.structs import replace

from scaleguard.diagnose.catalogue import sections
from scaleguard.present.console import Console
from scaleguard.present.probe_table import print_probe
from scaleguard.probe import schedule
from scaleguard.probe.findings import judge
from scaleguard.records.links import AllReduce, DeviceSpeed, Link, ProbedHost, ProbeResult


def cluster(count, rate=lambda a, b: 940e6, *, latency=lambda a, b: 50, per_host=1, rated=(), backend="gloo"):
    """`rate` and `latency` take two ranks."""
    hosts = [
        ProbedHost(
            name=f"node{index}",
            ranks=list(range(index * per_host, (index + 1) * per_host)),
            machine=index,
            interface="eth0" if rated else None,
            rated_bits_per_s=rated[index] if rated else None,
        )
        for index in range(count)
    ]
    links = [
        Link(
            ranks=(a, b),
            bits_per_s=rate(a, b),
            latency_us=latency(a, b),
            local=a // per_host == b // per_host,
        )
        for pairs in schedule.plan([host.ranks for host in hosts])
        for a, b in pairs
    ]
    all_reduce = AllReduce(latency_us=50, bus_bits_per_s=1e9)
    return ProbeResult(
        world_size=count * per_host,
        backend=backend,
        streams=4,
        hosts=hosts,
        links=links,
        all_reduce=all_reduce,
    )


def blamed(result):
    return [finding.ranks for finding in judge(result).findings]


def behind(*slow, rate=94e6, usual=940e6):
    return lambda a, b: rate if {a, b} & set(slow) else usual


@pytest.mark.parametrize("count", [3, 4, 5, 8, 9, 40])
def test_any_one_slow_host_is_named_alone(count):
    for host in range(count):
        assert blamed(cluster(count, behind(host))) == [[host]]


def test_any_two_slow_hosts_are_named():
    for slow in combinations(range(4), 2):
        assert blamed(cluster(4, behind(*slow))) == [[host] for host in slow]


def test_a_host_is_named_as_all_its_ranks():
    assert blamed(cluster(3, behind(2), per_host=2)) == [[2, 3]]


def test_a_slow_pair_is_named_beside_a_slow_host():
    result = cluster(5, lambda a, b: 300e6 if (a, b) == (0, 3) else behind(4)(a, b))
    assert [(f.ranks, f.severity) for f in judge(result).findings] == [([4], "critical"), ([0, 3], "warning")]


def test_a_far_host_is_named_but_not_a_busy_scheduler():
    assert blamed(cluster(4, latency=behind(1, rate=20_000, usual=50))) == [[1]]
    assert blamed(cluster(4, latency=behind(1, rate=900, usual=50))) == []


@pytest.mark.parametrize(
    "rate",
    [
        lambda a, b: 94e6,
        behind(1, rate=800e6),
        behind(1, rate=6e9, usual=13e9),  # gloo, limited by the CPU
        lambda a, b: 9e9 if (a, b) == (0, 1) else 940e6,  # two in one rack
    ],
)
def test_look_alikes_blame_nobody(rate):
    assert blamed(cluster(6, rate)) == []


def test_pods_on_one_machine_are_no_measure_for_the_others():
    result = cluster(4, lambda a, b: 20e9 if (a, b) == (0, 1) else 940e6)
    hosts = [replace(host, machine=max(host.machine, 1)) for host in result.hosts]
    assert blamed(replace(result, hosts=hosts)) == []


def test_links_far_below_their_rating_fault_the_whole_job():
    result = cluster(2, lambda a, b: 3.7e9, rated=[10e9, 10e9])
    (finding,) = judge(result).findings
    assert (finding.ranks, finding.evidence["rated_bits_per_s"]) == ([], 10e9)
    result = replace(result, links=[replace(result.links[0], several_streams_bits_per_s=9.3e9)])
    assert "4 streams together get 9.3 Gbit/s" in judge(result).findings[0].message
    assert blamed(cluster(2, lambda a, b: 9.3e9, rated=[10e9, 10e9])) == []


@pytest.mark.parametrize("rated", [[1e9, 100e6], [1e9, 100e6, 1e9, 1e9], [1e9] * 4])
def test_a_slow_port_gives_one_finding_whatever_its_rating(rated):
    assert blamed(cluster(len(rated), behind(1), rated=rated)) == [[1]]


def test_a_gpu_link_compares_with_the_same_pair_of_other_hosts():
    def by_design(a, b):
        return 800e9 if a // 2 == b // 2 else 100e9

    assert blamed(cluster(3, by_design, per_host=4, backend="nccl")) == []
    assert blamed(
        cluster(3, lambda a, b: by_design(a, b) / (4 if 5 in (a, b) else 1), per_host=4, backend="nccl")
    ) == [[5]]


@pytest.mark.parametrize(
    ("name", "gflops", "expected"), [("A100", 70, [[2]]), ("A100", 90, []), ("cpu", 70, [])]
)
def test_a_slow_device_is_a_straggler(name, gflops, expected):
    devices = [DeviceSpeed(rank=rank, name=name, gflops=gflops if rank == 2 else 100) for rank in range(4)]
    assert blamed(replace(cluster(4), devices=devices)) == expected


def test_the_table_keeps_names_as_text_and_stays_short():
    result = cluster(40, behind(39))
    result = replace(result, hosts=[*result.hosts[:39], replace(result.hosts[39], name="[red]x\x1b[2J")])
    out = io.StringIO()
    print_probe(Console(out), judge(result))
    text = out.getvalue()
    assert text.startswith("ScaleGuard: slow link at rank 39")
    assert "[red]x\\x1b[2J" in text
    assert "\x1b" not in text
    assert len(text.splitlines()) < 60


def test_the_rule_has_a_page():
    assert "scaleguard probe" in sections("slow-link")["What it detects"]
