"""Which link is slow, from simulated counters of sockets and of RDMA ports."""

import pytest

from scaleguard.records.facts import Connection, Interface, RdmaPorts, Traffic
from tests.support.simulated import Job

pytestmark = pytest.mark.quick

STEP_BYTES = 2_000_000


def traffic(job, peer, mbits, extra_ms=0.0, blocked_ms=0.0, sampled=0):
    """Sixty steps' bytes to `peer`."""
    step_s = (job.comm_ms.mean() + job.own_ms.sum(axis=2).mean(axis=0).max()) / 1000
    busy_s = 8e-6 * STEP_BYTES / mbits + (extra_ms + blocked_ms) / 1000
    return Traffic(
        60 * step_s,
        (Connection(peer, 60 * STEP_BYTES, 60 * busy_s, 60 * blocked_ms / 1000, sampled * 10**6),),
    )


def ring(*mbits, ranks_per_host=1):
    """Host n sends to the next one at `mbits[n]`."""
    hosts = len(mbits)
    job = Job(hosts * ranks_per_host, ranks_per_host=ranks_per_host, comm_ms=8e-3 * STEP_BYTES / min(mbits))
    for host, speed in enumerate(mbits):
        job.counters(slice(host * ranks_per_host, (host + 1) * ranks_per_host), addresses=(host,))
        job.counters([host * ranks_per_host], traffic=traffic(job, (host + 1) % hosts, speed))
    return job


def slow_link(job):
    return next((finding for finding in job.report().findings if finding.rule == "slow-link"), None)


@pytest.mark.parametrize(
    ("mbits", "ranks"),
    [
        ((90, 800, 800, 90), [0]),
        ((90, 90, 800, 800), [1]),
        ((450, 90, 90, 1000), [2]),  # A neighbour's other link reads slow too.
        ((800, 800, 290, 280), [3]),
        ((90, 90, 5000), [1]),
        ((90, 90, 90, 90, 800, 800, 800, 800), [1, 3]),  # Host 2 lies between two slow ones.
        ((800, 90, 800, 800), [1, 2]),  # With one slow direction, it may be either end.
    ],
)
def test_the_host_that_the_slow_connections_touch(mbits, ranks):
    finding = slow_link(ring(*mbits))
    assert finding.ranks == ranks and finding.evidence["bits_per_s"] == pytest.approx(
        1e6 * min(mbits), rel=0.05
    )


def test_the_price_is_the_time_beyond_the_other_links():
    [first, *_] = ring(100, 100, 800, 800, ranks_per_host=2).report().findings
    assert (first.rule, first.ranks) == ("slow-link", [2, 3]) and "node1 delivers 100 Mbit/s" in first.message
    assert first.cost == pytest.approx((160 - 20) / (160 + 49), abs=0.02)
    assert first.evidence["connections"][0].keys() == {"from", "to", "bits_per_s"}


def test_links_that_idle_behind_the_slow_one_do_not_hide_it_or_its_price():
    """These are readings of a real job with two buckets, whose links had 94 and 800 Mbit/s."""
    job = ring(90, 90, 800, 800)
    for rank, (mbits, sampled) in enumerate([(80, 161), (74, 117), (133, 2834), (120, 1339)]):
        job.counters([rank], traffic=traffic(job, (rank + 1) % 4, mbits, sampled=sampled), overlap_ms=1.0)
    first = job.report().findings[0]
    assert (first.rule, first.ranks) == ("slow-link", [1]) and first.cost > 0.6
    assert first.evidence["bits_per_s"] == pytest.approx(90e6, rel=0.05)


@pytest.mark.parametrize("between", [161, 1216], ids=["steady", "sampled in a burst"])
@pytest.mark.parametrize(("beyond", "ranks"), [(958, [0]), (121, [0, 1])])
def test_a_neighbour_whose_other_link_reads_as_slow_is_judged_by_its_samples(between, beyond, ranks):
    job = ring(90, 800, 800, 90)
    for rank, (mbits, sampled) in enumerate([(88, between), (92, beyond), (174, 2834), (91, 117)]):
        job.counters([rank], traffic=traffic(job, (rank + 1) % 4, mbits, sampled=sampled))
    assert slow_link(job).ranks == ranks


def test_the_words_give_the_figures_of_the_evidence():
    link, *rest = ring(100, 94, 683, 1050, 1100).report().findings
    speeds = sorted(one["bits_per_s"] for one in link.evidence["connections"])
    assert speeds == pytest.approx([94e6, 100e6, 683e6, 1050e6, 1100e6], rel=0.001)
    assert (
        "94 Mbit/s to 100 Mbit/s, in and out" in link.message and "683 Mbit/s to 1.1 Gbit/s" in link.message
    )
    assert link.evidence["others_bits_per_s"] == speeds[2]
    assert "about 155 ms of the 170 ms of comm" in link.message and round(link.evidence["comm_ms"]) == 170
    [bound] = rest
    assert "takes 170 ms of a 220 ms step" in bound.message and "account for 155 ms" in bound.message
    assert link.cost + bound.cost == pytest.approx(170 / 219, abs=0.01)


def test_a_large_job_lists_only_its_slowest_connections():
    connections = slow_link(ring(90, 90, *[800] * 62)).evidence["connections"]
    assert len(connections) == 16 and {one["to"] for one in connections[:2]} == {"node1", "node2"}


@pytest.mark.parametrize("mbits", [(200, 197, 196, 196), (90, 90, 90), (700, 900, 1000, 650), (900, 900)])
def test_equal_links_blame_nobody(mbits):
    assert slow_link(ring(*mbits)) is None


@pytest.mark.parametrize("waiting", [{"blocked_ms": 80}, {"extra_ms": 40}])
def test_a_late_peer_is_no_slow_link(waiting):
    """Its full buffer, or its delayed acknowledgement, keeps the connection to it busy."""
    job = ring(800, 800, 800, 800).add("backward", 80, ranks=[1])
    assert slow_link(job.counters([0], traffic=traffic(job, 1, 800, **waiting))) is None


def test_pods_on_one_machine_do_not_make_the_real_links_look_slow():
    job = ring(20_000, 900, 20_000, 900, 20_000, 900)
    for rank in range(6):
        job.facts([rank], machine={"kernel_id": f"machine{rank // 2}"})
    assert slow_link(job) is None


def test_a_link_that_has_become_slow_is_given_its_present_speed():
    job = ring(300, 300, 800, 800)
    for rank, mbits in enumerate((100, 100, 800, 800)):
        job.counters([rank], recent_traffic=traffic(job, (rank + 1) % 4, mbits))
    assert slow_link(job).evidence["bits_per_s"] == pytest.approx(100e6)


def test_two_hosts_are_held_against_their_rating():
    job = ring(900, 900).facts(machine={"interfaces": (Interface("eth0", True, 10e9),)})
    first = job.counters(sent_bytes={"eth0": 10**9}).report().findings[0]
    assert (first.rule, first.ranks) == ("slow-link", []) and "rated 10 Gbit/s" in first.message


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        (RdmaPorts(25e9), "runs at 25 Gbit/s"),
        (RdmaPorts(100e9, errors=500), "link errors"),
        (RdmaPorts(100e9, wait_ticks=10**10), "wait far longer"),
    ],
)
def test_rdma_ports_are_compared_across_hosts(odd, said):
    job = Job(4, comm_ms=40).counters(rdma_sent_bytes=10**10, rdma=RdmaPorts(100e9, 1, 10**7))
    report = job.counters([2], rdma=odd).report()
    [finding] = [one for one in report.findings if one.rule == "slow-link"]
    assert (finding.ranks, finding.cost_bound) == ([2], "at most") and said in finding.message
    assert slow_link(job.counters(rdma=odd)) is None
