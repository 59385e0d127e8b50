"""Rules that need a GPU, on facts shaped as NVML, NCCL and sysfs give them."""

from dataclasses import replace

import pytest

from scaleguard.analyse.series import SeriesBuilder
from scaleguard.diagnose.report import make_report
from scaleguard.records.facts import GpuCounters, Interface
from scaleguard.records.phases import PHASES
from tests.support.simulated import Job

pytestmark = pytest.mark.quick

GIGABIT = Interface(name="eno1", physical=True, rated_bits_per_s=1e9)
TEN_GIGABIT = Interface(name="ens2f0", physical=True, rated_bits_per_s=1e10)
VETH = Interface(name="veth0", rated_bits_per_s=1e10)
COOL = GpuCounters(samples=20, utilisation=0.6, clock_share=0.98)


def gpu_job(world_size=4, per_host=2, visible=None, **options):
    job = Job(world_size, ranks_per_host=per_host, **options).counters(gpu=COOL)
    for rank in range(world_size):
        device = {"kind": "cuda", "index": rank % per_host, "name": "NVIDIA A100-SXM4-80GB"}
        device |= {"uuid": f"GPU-5fd4b1c2-9c1e-7d3a-0b6e-{rank:012x}", "visible_gpus": visible or per_host}
        job.facts([rank], device=device, backend="nccl", model={"gpus": 1}, machine={"shm_bytes": 2**34})
    return job


def found(job):
    return [(finding.rule, finding.severity, finding.ranks) for finding in job.report().findings]


def test_sound_gpu_job():
    assert found(gpu_job()) == []


def test_idle_devices():
    assert found(gpu_job(visible=4)) == [("idle-devices", "info", [])]
    granted = gpu_job(visible=4).facts(environment={"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    assert found(granted) == [("idle-devices", "warning", [])]
    assert found(Job(1).facts(device={"visible_gpus": 1})) == [("idle-devices", "warning", [])]


def test_one_visible_gpu_for_each_rank_and_a_model_over_two_are_not_idle():
    assert found(gpu_job(visible=1)) == []
    assert found(gpu_job(visible=4).facts(model={"gpus": 2})) == []


def test_shared_device():
    job = gpu_job()
    job.facts([1], device=job.meta.ranks[0].device)
    assert found(job) == [("shared-device", "warning", [0, 1])]


def test_equal_indices_and_slices_of_one_gpu_are_not_shared():
    assert found(gpu_job(visible=1).facts(device={"index": 0})) == []
    job = gpu_job(2, visible=1).facts(device={"uuid": "GPU-0", "index": 0, "name": "NVIDIA A100 MIG 3g.40gb"})
    for rank in range(2):
        job.facts([rank], environment={"CUDA_VISIBLE_DEVICES": f"MIG-c6d4f1ef-{rank}"})
    assert found(job) == []


def throttled(clock_share, reason="sw_thermal_slowdown"):
    return GpuCounters(samples=20, utilisation=1.0, clock_share=clock_share, throttled={reason: 18})


def test_hot_gpu_takes_the_cost_from_straggler():
    job = gpu_job().add("forward", 15, [2]).add("backward", 30, [2]).counters([2], gpu=throttled(0.5))
    assert found(job) == [("gpu-throttled", "critical", [2])]
    assert job.report().findings[0].cost == pytest.approx(45 / 95, abs=0.02)


def test_all_gpus_far_below_their_clocks():
    assert found(gpu_job().counters(gpu=throttled(0.5, "hw_slowdown"))) == [("gpu-throttled", "critical", [])]


def test_the_usual_power_cap_and_harmless_throttling_are_no_fault():
    assert found(gpu_job().counters(gpu=throttled(0.85, "sw_power_cap"))) == []
    assert found(gpu_job().counters([2], gpu=throttled(0.8))) == []


def test_a_t4_at_its_power_cap_is_healthy_alone_and_beside_another_model():
    assert gpu_job().counters(gpu=throttled(0.57, "the power cap")).report().healthy
    job = (
        gpu_job()
        .facts([2, 3], device={"name": "Tesla T4"})
        .counters([2, 3], gpu=throttled(0.57, "the power cap"))
    )
    assert [rule for rule, _, _ in found(job.add("backward", 40, [2, 3]))] == ["straggler"]


def test_a_t4_with_more_work_is_not_throttled_because_its_waiting_peers_boost():
    job = gpu_job().add("backward", 45, [2]).counters(gpu=throttled(0.77, "the power cap"))
    assert found(job.counters([2], gpu=throttled(0.57, "the power cap"))) == [("straggler", "critical", [2])]


@pytest.mark.parametrize("slower_ms", [30, 0])
def test_a_card_is_compared_with_its_own_past(slower_ms):
    job = gpu_job(1, per_host=1, steps=200).counters(gpu=throttled(0.7, "the power cap"))
    job.add("backward", slower_ms, steps=slice(100, None))
    series, summed = SeriesBuilder(1), 0.0
    for sample in range(1, 21):
        summed += 0.9 if sample <= 10 else 0.5
        series.latest[0] = {"step": 10 * sample, "gpu.samples": sample, "gpu.clock_share": summed}
        series.latest[0]["gpu.throttled.the power cap"] = max(sample - 10, 0)
        series.keep(sample)
    problems = make_report(replace(job.run(), series=series.series())).problems
    assert [finding.rule for finding, _ in problems] == ["gpu-throttled"] * bool(slower_ms)
    for finding, _ in problems:
        assert "down from 90%" in finding.message and finding.since_step == pytest.approx(101, abs=2)


def test_waiting_for_a_core_costs_a_gpu_job_only_what_its_queue_did_not_hide():
    job = gpu_job(2).facts(machine={"cores": "0-1", "host_cores": 2})
    run = job.counters(cpu_s=5.0, cores_busy_s=20.0, run_queue_s=4.0).run()
    assert [finding.rule for finding in make_report(run).findings] == ["cpu-contention"]
    for utilisation in (0.99, 1.0):
        run = job.counters(gpu=GpuCounters(samples=20, utilisation=utilisation)).run()
        run.totals.columns |= dict.fromkeys(["starved_phases", "exposed_phases"], 0 * run.totals.phases_ms)
        assert make_report(run).healthy


@pytest.mark.parametrize("phase", ["to_device", "forward", "optimizer", "other"])
@pytest.mark.parametrize("seen_share", [1.0, 0.7])
def test_idle_time_that_the_marks_saw_only_in_part_is_priced_in_full(phase, seen_share):
    job = gpu_job(1, per_host=1, comm_ms=0).add(phase, 75)
    idle_share = 75 / job.run().phases_ms.sum()
    run = job.counters(gpu=GpuCounters(samples=20, utilisation=1 - idle_share)).run()
    idle_ms = 0 * run.totals.phases_ms
    idle_ms[:, PHASES.index(phase)] = 75 * run.totals.steps
    run.totals.columns |= {"starved_phases": seen_share * idle_ms, "exposed_phases": idle_ms}
    (finding,) = make_report(run).findings
    assert (finding.rule, finding.phase) == ("host-bound", phase)
    assert finding.cost == pytest.approx(idle_share, abs=0.01)


def test_allocator_retries():
    job = gpu_job().counters([1], gpu=GpuCounters(samples=20, allocator_retries=11))
    assert found(job) == []
    job.add("backward", 200, [1], slice(7, None, 5))
    assert found(job) == [("allocator-retries", "critical", [1])]
    assert job.report().findings[0].cost == pytest.approx(40 / 90, abs=0.02)


def test_recompilation():
    job = gpu_job().counters(compilations=6)
    assert found(job) == []
    assert found(job.add("forward", 900, steps=[8, 11, 19, 30, 41, 55])) == [
        ("recompilation", "critical", [])
    ]


def test_compiling_once_for_a_short_last_batch_is_no_recompilation():
    assert found(gpu_job().counters(compilations=1).add("forward", 900, steps=[30])) == []


def transport(job):
    (finding,) = job.report().findings
    assert finding.rule == "slow-transport" and finding.severity != "info"
    return finding


def test_gloo_with_gpu_gradients_takes_the_cost_from_communication_bound():
    finding = transport(gpu_job(comm_ms=49).facts(backend="gloo"))
    assert finding.evidence["kinds"] == ["gloo"] and finding.cost == pytest.approx(0.5, abs=0.02)


def test_small_shared_memory_makes_nccl_fail_and_is_no_cause_of_slowness():
    assert found(gpu_job().facts(machine={"shm_bytes": 64 * 2**20})) == []


@pytest.mark.parametrize(
    ("environment", "verbs", "advice"),
    [({}, False, "libibverbs"), ({"NCCL_IB_DISABLE": "1"}, False, "Unset"), ({}, True, "NCCL_DEBUG")],
)
def test_sockets_beside_idle_rdma(environment, verbs, advice):
    job = gpu_job(comm_ms=40).facts(machine={"rdma_devices": ("mlx5_0",)}, environment=environment)
    assert (
        advice
        in transport(job.counters(sent_bytes={"eth0": 10**9}, rdma_sent_bytes=0, verbs_loaded=verbs)).fix
    )


def test_rdma_in_use_beside_other_traffic():
    job = gpu_job().facts(machine={"rdma_devices": ("mlx5_0",)})
    assert found(job.counters(sent_bytes={"eth0": 10**8}, rdma_sent_bytes=10**10, verbs_loaded=True)) == []


def test_traffic_on_the_slower_interface():
    job = gpu_job(comm_ms=40).facts(machine={"interfaces": (GIGABIT, TEN_GIGABIT)})
    finding = transport(
        job.counters(sent_bytes={"ens2f0": 10**9}).counters([2, 3], sent_bytes={"eno1": 2 * 10**9})
    )
    assert finding.ranks == [2, 3] and "NCCL_SOCKET_IFNAME=ens2f0" in finding.fix


def test_a_virtual_interfaces_rating_means_nothing():
    assert (
        found(gpu_job().facts(machine={"interfaces": (GIGABIT, VETH)}).counters(sent_bytes={"eno1": 10**9}))
        == []
    )
