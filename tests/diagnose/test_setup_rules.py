"""Rules that go by facts about the launch, the model, the data and the CPU."""

import pytest

from scaleguard.records.facts import DataParallelUse, Duplicates
from scaleguard.records.steps import Flag, Purpose, Shape
from tests.support.simulated import Job

pytestmark = pytest.mark.quick


def found(job):
    return [(finding.rule, finding.severity, finding.ranks) for finding in job.report().findings]


@pytest.mark.parametrize(("parallelism", "advice"), [("none", "Wrap the model"), ("ddp", "Call the wrapper")])
def test_no_gradient_sync(parallelism, advice):
    job = Job(reduce_every=0).facts(model={"parallelism": parallelism}).collective("loss", 0.1, "forward")
    assert found(job) == [("no-gradient-sync", "critical", [])]
    assert advice in job.report().findings[0].fix


def test_no_gradient_sync_look_alikes():
    assert found(Job(1)) == []
    assert found(Job(steps=30, accumulate=50)) == []
    averaged = Job(reduce_every=0).facts(model={"parallelism": "none"})
    assert found(averaged.collective("average", 1, "optimizer", slice(9, None, 10), 4_000_000)) == []


def test_unobserved_communication_is_neither_healthy_nor_unsynced():
    job = Job(reduce_every=0)
    job.flags |= Flag.UNOBSERVED
    report = job.report()
    assert (report.findings, report.healthy, report.efficiency) == ([], None, None)
    assert report.ranks[0].phases_ms["comm"] is None and "cannot be timed" in report.unmeasured["comm"]


@pytest.mark.parametrize(
    "launcher",
    [
        {"WORLD_SIZE": "2", "RANK": "1"},
        {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "train"},
        {"SLURM_NNODES": "1", "SLURM_NTASKS_PER_NODE": "2"},
        {"OMPI_COMM_WORLD_SIZE": "8"},
        {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "auto"},
        {"PET_NNODES": "2", "TORCHELASTIC_RUN_ID": "standalone", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"},
        {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "1"},
    ],
)
def test_process_that_trains_alone_against_its_launch(launcher):
    assert found(Job(1).facts(launcher=launcher)) == [("launch-mismatch", "critical", [])]


def test_duplicate_node_ranks_and_renumbered_ranks():
    assert found(Job(4, ranks_per_host=2).facts(launcher={"NODE_RANK": "0"})) == [
        ("launch-mismatch", "warning", [2, 3])
    ]
    assert found(Job(2).facts(launcher={"RANK": "0", "WORLD_SIZE": "2"})) == [
        ("launch-mismatch", "warning", [1])
    ]


@pytest.mark.parametrize(
    "launcher",
    [
        {"SLURM_NTASKS": "16", "SLURM_JOB_NAME": "bash"},
        {"SLURM_NTASKS": "16", "TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4", "GROUP_RANK": "0"},
        {"WORLD_SIZE": "1", "RANK": "0"},
        {"PET_NNODES": "1:4", "WORLD_SIZE": ""},
        {
            "SLURM_STEP_NUM_TASKS": "4",
            "SLURM_NTASKS": "16",
            "SLURM_NNODES": "2",
            "SLURM_NTASKS_PER_NODE": "8",
        },
        {"SLURM_NTASKS": "4", "SLURM_NNODES": "1", "SLURM_NTASKS_PER_NODE": "8"},
        {
            "PET_NNODES": "1",
            "PET_NPROC_PER_NODE": "16",
            "TORCHELASTIC_RUN_ID": "none",
            "LOCAL_WORLD_SIZE": "4",
        },
    ],
)
def test_nested_and_interactive_launches_are_no_mismatch(launcher):
    assert found(Job(4, ranks_per_host=4).facts(launcher=launcher)) == []


def test_nodes_of_unequal_size_are_no_mismatch():
    launcher = {"PET_NNODES": "2", "TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "2"}
    job = Job(3, ranks_per_host=2).facts(launcher=launcher).facts([2], launcher={"LOCAL_WORLD_SIZE": "1"})
    assert found(job) == []


def test_unsharded_ranks():
    job = Job().set(duplicates=Duplicates(groups=((0, 1, 2, 3),), evidence="dataset"))
    report = job.report()
    assert found(job) == [("unsharded-data", "critical", [])]
    assert report.findings[0].cost == 0.75
    assert report.distinct_samples_per_s == pytest.approx(report.samples_per_s / 4, rel=1e-4)


def test_stream_repeated_by_workers():
    job = Job(1).facts(loader={"sampler": "", "sampling": "stream", "workers": 2})
    (finding,) = job.set(duplicates=Duplicates(repeated_by_workers=(0,))).report().findings
    assert (finding.rule, finding.cost) == ("unsharded-data", 0.5) and "get_worker_info" in finding.fix


def test_pipeline_stages_may_share_a_batch():
    job = Job(2, reduce_every=0).collective("send", 1, "forward", purpose=Purpose.STAGES, shape=Shape.PAIR)
    assert found(job.set(duplicates=Duplicates(groups=((0, 1),), evidence="batches"))) == []


@pytest.mark.parametrize(("steps", "rules"), [(1, []), (2, ["unsharded-data"])])
def test_shared_batches_are_judged_only_once_a_whole_step_is_known(steps, rules):
    job = Job(2, steps).set(state="running", duplicates=Duplicates(groups=((0, 1),), evidence="batches"))
    assert [rule for rule, *_ in found(job)] == rules


def test_unused_parameter_search():
    def searching():
        return Job().facts(model={"find_unused_parameters": True}).counters(unused_parameters=False)

    assert found(searching()) == [("unused-parameter-search", "warning", [])]
    assert found(searching().facts(trainer="transformers")) == [("unused-parameter-search", "info", [])]
    assert found(searching().counters([2], unused_parameters=True)) == []
    assert found(searching().counters(unused_parameters=None)) == []


@pytest.mark.parametrize(
    ("devices", "rule"),
    [(0, "data-parallel-single-device"), (1, "data-parallel-single-device"), (4, "data-parallel")],
)
def test_data_parallel(devices, rule):
    job = Job(1).facts(model={"data_parallel": (DataParallelUse(path="encoder", devices=devices),)})
    assert found(job) == [(rule, "warning", [])]
    assert "encoder" in job.report().findings[0].message


def test_distributed_data_parallel_is_not_data_parallel():
    assert found(Job().facts(model={"parallelism": "ddp", "gpus": 1})) == []


def test_debug_modes():
    assert found(Job().counters([1], anomaly_detection=True)) == [("debug-mode", "warning", [1])]
    assert found(Job().facts(debug_level="DETAIL")) == [("debug-mode", "warning", [])]
    blocking = Job().facts(environment={"CUDA_LAUNCH_BLOCKING": "1"})
    assert found(blocking) == [("debug-mode", "info", [])]
    assert found(blocking.facts(device={"kind": "cuda"}, backend="nccl")) == [("debug-mode", "warning", [])]


def test_debug_settings_that_are_off():
    assert found(Job().facts(debug_level="INFO", environment={"CUDA_LAUNCH_BLOCKING": "0"})) == []


def test_fixed_step_budget_is_information_for_several_ranks_only():
    job = Job().facts(step_budget=1000)
    assert found(job) == [("fixed-step-budget", "info", [])] and job.report().healthy
    assert found(Job(1).facts(step_budget=1000)) == []


def test_missing_ranks_blame_nobody_for_time():
    job = Job().add("backward", 40, [2]).set(absent=(1, 2, 3))
    assert found(job) == [("missing-ranks", "warning", [1, 2, 3])]
    assert job.report().ranks[0].phases_ms["wait"] is None


def crowded(**machine):
    return Job(4, ranks_per_host=4).facts(machine=machine)


@pytest.mark.parametrize(
    ("machine", "counters", "limit"),
    [
        ({"cores": "0-1"}, {"cpu_s": 5.0, "run_queue_s": 4.0}, "CPU affinity"),
        (
            {"cores": "0-7", "host_cores": 8, "threads": 8},
            {"cpu_s": 20.0, "run_queue_s": 4.0},
            "all the host has",
        ),
        ({"quota_cores": 2.0, "cgroup": "/pod"}, {"cpu_s": 5.0, "throttled_s": 4.0}, "cgroup quota"),
    ],
)
def test_cpu_oversubscribed(machine, counters, limit):
    job = crowded(**machine).counters(**counters)
    (finding,) = job.report().findings
    assert (finding.rule, finding.evidence["limit"]) == ("cpu-oversubscribed", limit)
    assert finding.cost == pytest.approx(0.4, abs=0.01)
    assert finding.cost_bound == "at least" and "at least 40%" in finding.headline


def test_workers_pinned_to_one_core_take_the_cost_from_input_bound():
    job = Job(1).add("data", 50).facts(loader={"workers": 4})
    job.counters(worker_cores="0", worker_cpu_s=10.0, worker_queue_s=30.0, worker_samples=5)
    (finding,) = job.report().findings
    assert finding.rule == "cpu-oversubscribed" and "worker_init_fn" in finding.fix


def test_threads_that_sleep_or_fit_are_not_oversubscribed():
    assert found(crowded(cores="0-1", threads=8).counters(cpu_s=0.5, run_queue_s=0.1)) == []
    assert found(crowded(cores="0-7", threads=2).counters(cpu_s=19.0, run_queue_s=0.1)) == []


def test_a_rank_that_queues_no_more_than_its_peers_is_still_a_straggler():
    job = crowded(cores="0-1", threads=8).counters(cpu_s=10.0, run_queue_s=3.0).add("forward", 60, ranks=[1])
    assert {(f.rule, tuple(f.ranks)) for f in job.report().findings if f.severity != "info"} == {
        ("straggler", (1,)),
        ("cpu-oversubscribed", ()),
    }
