"""Launchers' variables, the rounds, devices and interfaces: the parts that need no process."""

from itertools import combinations

import pytest

from scaleguard.errors import ScaleGuardError
from scaleguard.probe import schedule
from scaleguard.probe.launch import Launch, first_node, read_launch
from scaleguard.probe.places import Place, carrier, choose_devices, hosts_of
from scaleguard.probe.transfers import fit_all_reduce
from scaleguard.records.facts import Interface
from scaleguard.records.links import Timing

SLURM = "SLURM_PROCID=3 SLURM_NTASKS=8 SLURM_JOB_NODELIST=gpu[07-10] SLURM_JOB_ID=120042"


def launch(text):
    return read_launch(dict(word.split("=") for word in text.split()))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=job-master-0 MASTER_PORT=23456", (1, 2, "job-master-0", 23456)),
        (SLURM, (3, 8, "gpu07", 15042)),
        (f"{SLURM} SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=gpu09", (3, 4, "gpu09", 15042)),
        (f"{SLURM} RANK=5 WORLD_SIZE=6 MASTER_ADDR=a MASTER_PORT=7", (5, 6, "a", 7)),
        (f"{SLURM} PMI_RANK=1 PMI_SIZE=2", (1, 2, "gpu07", 15042)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 MASTER_ADDR=a", (1, 4, "a", 29500)),
        ("PET_NODE_RANK=1 PET_NNODES=3 PET_MASTER_ADDR=a PET_MASTER_PORT=7", (1, 3, "a", 7)),
        (
            "PET_NODE_RANK=1 PET_NNODES=3 PET_MASTER_ADDR=a RANK=4 WORLD_SIZE=6 MASTER_ADDR=b",
            (4, 6, "b", 29500),
        ),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2", (1, 2, "127.0.0.1", 29500)),
    ],
)
def test_reads_each_launcher(variables, expected):
    found = launch(variables)
    assert (found.rank, found.world_size, found.address, found.port) == expected


@pytest.mark.parametrize("variables", ["", "RANK=0", "WORLD_SIZE=1", "RANK=0 WORLD_SIZE=1", "SLURM_NTASKS=4"])
def test_a_process_alone_needs_no_address(variables):
    assert launch(variables) == Launch()


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ("WORLD_SIZE=2", "RANK is not set"),
        ("RANK=1", "WORLD_SIZE is not set"),
        ("RANK=2 WORLD_SIZE=2", "count from 0"),
        ("RANK=-1 WORLD_SIZE=2", "RANK is '-1'"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "MASTER_ADDR is not set"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT"),
    ],
)
def test_wrong_variables_are_named(variables, said):
    with pytest.raises(ScaleGuardError, match=said):
        launch(variables)


def test_slurm_node_lists():
    lists = ["a,b", "gpu[07-09,12]-ib,cpu1", "r[1-2]n[03,05]", "n1,n[2-3]"]
    assert [first_node(nodes) for nodes in lists] == ["a", "gpu07-ib", "r1n03", "n1"]


@pytest.mark.parametrize("hosts", [*range(1, 12), 64, 501])
def test_rounds_never_share_a_rank_and_grow_no_faster_than_hosts(hosts):
    rounds = schedule.pair_rounds(range(hosts))
    pairs = [pair for round_ in rounds for pair in round_]
    assert len(rounds) <= min(hosts, schedule.SAMPLED_ROUNDS)
    assert all(len({rank for pair in round_ for rank in pair}) == 2 * len(round_) for round_ in rounds)
    assert len(set(pairs)) == len(pairs)
    if hosts <= schedule.ALL_PAIRS_UP_TO:
        assert sorted(pairs) == list(combinations(range(hosts), 2))
    else:
        assert (
            min(sum(host in pair for pair in pairs) for host in range(hosts)) >= schedule.SAMPLED_ROUNDS - 1
        )


def test_hosts_meet_through_their_first_ranks_and_then_measure_within():
    rounds = schedule.plan([[0, 1], [2], [3, 4]])
    assert sorted(pair for round_ in rounds[:3] for pair in round_) == [(0, 2), (0, 3), (2, 3)]
    assert rounds[3:] == [[(0, 1), (3, 4)]]


def test_containers_with_one_hostname_are_different_hosts():
    places = [Place("box", "m", network, (), None) for network in "aba"]
    assert [(host.name, host.ranks) for host in hosts_of(places)] == [("box#0", [0, 2]), ("box#1", [1])]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (["ab", "ab"], ("nccl", [0, 1])),
        (["a", "b"], ("nccl", [0, 0])),  # SLURM shows each task its own GPU
        (["a", "a"], ("gloo", [None, None])),
        (["a", ""], ("gloo", [None, None])),
    ],
)
def test_nccl_needs_a_gpu_for_each_rank(visible, expected):
    assert choose_devices([Place("h", "m", "n", tuple(gpus), None) for gpus in visible]) == expected
    if expected[0] == "gloo":
        with pytest.raises(ScaleGuardError, match="rank 1 found none"):
            choose_devices([Place("h", "m", "n", tuple(gpus), "nccl") for gpus in visible])


def test_each_rank_gets_the_gpu_that_is_its_own():
    def chosen(*own):
        return choose_devices([Place("h", "m", "n", tuple("abcd"), None, index) for index in own])[1]

    assert chosen(3, 2) == [3, 2] and chosen(None, 0) == [1, 0]
    assert chosen(0, 0) == chosen(7, 9) == [0, 1]


def test_only_the_physical_interface_that_carried_the_probe_gives_a_rating():
    slow, fast = (
        Interface(name=n, physical=True, rated_bits_per_s=r) for n, r in [("eno1", 1e9), ("ens2", 1e10)]
    )
    known = [fast, slow, Interface(name="veth0", rated_bits_per_s=1e10)]
    assert carrier(known, {"ens2": 10**12}, {"ens2": 10**12 + 900, "eno1": 10**8}) == slow
    assert carrier(known, {}, {"veth0": 10**9, "eno1": 10**7}) == Interface()
    assert carrier(known, {}, {"eno1": 5000}) == Interface()  # RDMA passes the counters by


def test_the_fit_recovers_latency_and_bus_bandwidth():
    timings = [Timing(bytes=size, ms=6 * 0.05 + 1.5 * size * 8000 / 1e9) for size in (4, 4096, 2**20, 2**24)]
    fitted = fit_all_reduce(timings, world_size=4)
    assert (fitted.latency_us, fitted.bus_bits_per_s) == pytest.approx((50, 1e9), rel=0.001)
