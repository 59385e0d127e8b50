"""The fault scenarios on simulated GPUs, whose hosts run ahead. A healthy step keeps a device busy for 64
ms."""

import gc
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.gpu_jobs import KERNELS_MS, GpuJob, run_on_gpus, started
from tests.support.jobs import WARMUP_STEPS, Delay, hang_in

pytestmark = pytest.mark.skipif(torch.__version__ < "2.6", reason="the simulation needs DDP's init_sync")
LAUNCH_BOUND = {"kernels_ms": {"forward": 8, "backward": 16, "optimizer": 2}, "launch_ms": 6}


def blamed(report):
    serious = [finding for finding, _ in report.problems if finding.severity != "info"]
    return [(f.rule, f.ranks, f.phase) for f in serious]


@pytest.mark.serial
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_healthy_job_whose_stalls_the_queue_hides(world_size, tmp_path):
    job = GpuJob(world_size, host=(Delay("data", 15), Delay("callbacks", 15)))
    trained = run_on_gpus(job, tmp_path)
    report, rank = trained.report, trained.report.ranks[0]
    assert report.healthy and not report.findings and report.device_busy > 0.9
    assert [rank.phases_ms[phase] for phase in ("data", "forward", "backward")] == pytest.approx(
        [0, 20, 40], abs=1.5
    )
    assert min(rank.host_phases_ms["data"], rank.host_phases_ms["callbacks"]) >= 15
    # A look at the weights takes two events, and 22 of these steps have one.
    assert trained.events_a_step <= 10 + 2 * 22 / job.steps and trained.events_left == 0
    assert trained.threads == world_size, "only the training thread, and autograd's under DDP"


@pytest.mark.serial
@pytest.mark.parametrize(("world_size", "nvml"), [(2, True), (1, False)])
def test_a_launch_bound_job(world_size, nvml, tmp_path):
    # A host that is ahead from the start cannot be told from one that synchronises, which lowers the price.
    together = Delay("other", stop=WARMUP_STEPS, action=KeepsItsDistance(tmp_path, 0, step_s=0.25))
    job = GpuJob(world_size, nvml=nvml, host=(together,) * (world_size > 1), **LAUNCH_BOUND)
    trained = run_on_gpus(job, tmp_path)
    report, busy = trained.report, 26 / trained.step_ms
    assert [(rule, ranks) for rule, ranks, _ in blamed(report)] == [("host-bound", [])]
    if nvml:
        assert report.device_busy == pytest.approx(busy, abs=0.05)
        assert report.findings[0].cost == pytest.approx(1 - busy, abs=0.1)
    else:
        assert report.device_busy is None and "NVML" in report.unmeasured["device_busy"]
        assert report.findings[0].cost_bound == "at most"


@pytest.mark.serial
@pytest.mark.parametrize(
    ("job", "rule"),
    [
        (
            GpuJob(2, steps=40, host=(Delay("forward", 6, (1,)),), **LAUNCH_BOUND),
            "host-bound",
        ),
        (GpuJob(2, steps=35, host=(Delay("data", 100), Delay("data", 4, (1,)))), "input-bound"),
    ],
)
def test_the_slowest_of_hosts_that_are_all_too_slow_is_no_straggler(job, rule, tmp_path):
    assert [found[:2] for found in blamed(run_on_gpus(job, tmp_path).report)] == [(rule, [])]


@dataclass
class KeepsItsDistance:
    """Makes each host's step last `step_s`, and keeps rank 1 `behind_ms` behind rank 0."""

    folder: Path
    behind_ms: float
    step_s: float = 0.16
    steps: int = 0

    def __call__(self):
        first_arrivals = np.memmap(self.folder / "arrivals", "f8", "r")[:2]
        while not first_arrivals.all():
            time.sleep(0.001)
        self.steps += 1
        due = (
            first_arrivals.max() + self.step_s * self.steps + self.behind_ms / 1000 * int(os.environ["RANK"])
        )
        time.sleep(max(due - time.perf_counter(), 0))


@pytest.mark.timed
@pytest.mark.parametrize(
    ("phase", "rule", "behind_ms"), [("other", "host-bound", 30), ("callbacks", "slow-callback", 75)]
)
def test_a_host_that_runs_behind_an_equally_slow_one_is_no_straggler(phase, rule, behind_ms, tmp_path):
    delay = Delay(phase, action=KeepsItsDistance(tmp_path, behind_ms))
    report = run_on_gpus(GpuJob(2, host=(delay,)), tmp_path).report
    assert blamed(report) == [(rule, [], phase)]
    assert report.findings[0].cost == pytest.approx(1 - 66 / 160, abs=0.07)


@pytest.mark.timed
@pytest.mark.parametrize("phase", ["other", "callbacks"])
def test_a_slow_host_is_still_named_where_its_peer_waits_for_it_in_the_same_phase(phase, tmp_path):
    delays = Delay(phase, 20), Delay(phase, 50, (1,))
    job = GpuJob(2, host=delays, synchronises_first=(phase,))
    assert blamed(run_on_gpus(job, tmp_path).report)[0] == ("straggler", [1], phase)


@pytest.mark.serial
@pytest.mark.parametrize("nvml", [True, False])
def test_synchronising_after_large_kernels_is_no_fault(nvml, tmp_path):
    report = run_on_gpus(GpuJob(synchronises=("forward",), nvml=nvml), tmp_path).report
    assert not blamed(report) and report.healthy is (True if nvml else None)


@pytest.mark.serial
def test_a_synchronisation_that_keeps_the_host_from_running_ahead(tmp_path):
    job = GpuJob(host=(Delay("forward", 30),))
    fixed, trained = (
        run_on_gpus(one, tmp_path / str(at))
        for at, one in enumerate([job, replace(job, synchronises=("other",))])
    )
    [finding] = trained.report.findings
    assert fixed.report.healthy and blamed(trained.report) == [("host-bound", [], "forward")]
    assert finding.evidence["synchronises_in"] == "other"
    assert finding.cost == pytest.approx(1 - fixed.step_ms / trained.step_ms, abs=0.07)


@pytest.mark.timed
@pytest.mark.parametrize(
    ("phase", "rule"), [("data", "input-bound"), ("callbacks", "slow-callback"), ("other", "host-bound")]
)
def test_a_host_stall_costs_only_what_the_queue_did_not_hide(phase, rule, tmp_path):
    trained = run_on_gpus(GpuJob(steps=24, host=(Delay(phase, 100),)), tmp_path)
    assert blamed(trained.report) == [(rule, [], phase)]
    assert trained.report.findings[0].cost == pytest.approx(1 - 64 / trained.step_ms, abs=0.05)


@pytest.mark.timed
def test_a_stall_is_not_booked_to_the_phase_in_which_the_queue_runs_dry(tmp_path):
    # Even where a sleep runs over, the callback has to end within the queue's 192 ms and outlast the loader.
    stalls = Delay("callbacks", 144), Delay("data", 105)
    trained = run_on_gpus(GpuJob(steps=24, kernels_ms={"backward": 168}, host=stalls), tmp_path)
    assert blamed(trained.report) == [("slow-callback", [], "callbacks")]
    assert trained.report.findings[0].cost == pytest.approx(1 - 192 / trained.step_ms, abs=0.05)


def collect_for_a_while():
    gc.callbacks.append(slow := lambda stage, _: time.sleep(0.03 * (stage == "start")))
    gc.collect(0)
    gc.callbacks.remove(slow)


@pytest.mark.timed
@pytest.mark.parametrize("synchronises", [(), ("optimizer",)])
def test_a_garbage_collection_counts_only_where_the_device_has_no_backlog(synchronises, tmp_path):
    job = GpuJob(steps=24, host=(Delay("other", action=collect_for_a_while),), synchronises=synchronises)
    assert blamed(run_on_gpus(job, tmp_path).report) == [("gc-pauses", [], "other")] * bool(synchronises)


@pytest.mark.timed
@pytest.mark.parametrize(
    ("fields", "phase"),
    [
        ({"device": (Delay("backward", 50, (1,)),)}, "backward"),
        ({"host": (Delay("data", 130, (1,)),)}, "data"),
        ({"host": (Delay("forward", 130, (1,)),)}, "forward"),
        ({"host": (Delay("data", 70, (1,)),), "synchronises": ("callbacks",)}, "data"),
        # A callback that ended just as the queue of 126 ms did would look like a synchronisation.
        (
            {"host": (Delay("callbacks", 100, (1,)), Delay("forward", 90)), "kernels_ms": {"backward": 100}},
            "callbacks",
        ),
    ],
)
def test_a_straggler_on_the_device_or_on_the_host(fields, phase, tmp_path):
    trained = run_on_gpus(job := GpuJob(2, steps=22, **fields), tmp_path)
    healthy_ms = sum((KERNELS_MS | job.kernels_ms).values()) + job.transfer_ms
    finding = trained.report.findings[0]
    assert blamed(trained.report) == [("straggler", [1], phase)]
    assert finding.cost == pytest.approx(1 - healthy_ms / trained.step_ms, abs=0.07)
    assert (finding.since_step, finding.until_step) == (1, None)
    assert ("not its GPU" in finding.fix) == (phase == "forward")


@pytest.mark.timed
def test_a_slow_link_is_communication_and_no_work_of_the_device(tmp_path):
    report = run_on_gpus(GpuJob(2, steps=22, transfer_ms=64), tmp_path).report
    assert blamed(report) == [("communication-bound", [], "comm")]
    assert (report.findings[0].cost, report.device_busy) == pytest.approx((0.5, 0.5), abs=0.05)


@pytest.mark.timed
@pytest.mark.parametrize("views", [False, True])
def test_copying_gradients_back_is_no_communication(views, tmp_path):
    job = GpuJob(2, steps=14, gradient_bytes=10**6, ddp={"gradient_as_bucket_view": views})
    phases = run_on_gpus(job, tmp_path).report.ranks[0].phases_ms
    assert (phases["comm"], phases["backward"]) == pytest.approx((2, 40 if views else 50), abs=1)


@pytest.mark.parametrize("unused", [False, True])
def test_unused_parameters_are_told_without_the_map_on_the_device(unused, tmp_path):
    job = GpuJob(2, steps=14, unused=unused, ddp={"find_unused_parameters": True})
    rules = [finding.rule for finding in run_on_gpus(job, tmp_path).report.findings]
    assert ("unused-parameter-search" in rules) is not unused


def stuck_in_own_code():
    time.sleep(600)


@pytest.mark.parametrize(
    ("phase", "synchronises"), [("data", ()), ("backward", ("other",)), ("callbacks", ())]
)
def test_a_hang_blames_the_stuck_rank_though_its_peer_has_run_ahead(phase, synchronises, tmp_path):
    delay = Delay(phase, ranks=(1,), start=8, action=stuck_in_own_code)
    job = GpuJob(2, host=(delay,), synchronises=synchronises, options={"hang_timeout": 1.5})
    with started(job, tmp_path) as ranks:
        hang = ranks.wait_for(lambda: hang_in(tmp_path))
    assert (hang["ranks"], hang["phase"], hang["evidence"]["waiting"]) == ([1], phase, [0])
    assert "stuck_in_own_code" in hang["evidence"]["stacks"][0]["frames"][-1]


def test_a_collective_that_never_ends_blames_no_rank(tmp_path):
    job = GpuJob(2, transfer_ms=10**7, host=(Delay("data", 300, (1,)),), options={"hang_timeout": 1.5})
    with started(job, tmp_path) as ranks:
        hang = ranks.wait_for(lambda: hang_in(tmp_path))
    assert (hang["ranks"], hang["evidence"]["kind"]) == ([], "same-collective")


def test_a_kernel_that_never_ends_is_told_from_a_stuck_host(tmp_path):
    delay = Delay("forward", 10**8, (1,), start=8)
    with started(
        GpuJob(2, device=(delay,), synchronises=("forward",), options={"hang_timeout": 1.5}), tmp_path
    ) as ranks:
        hang = ranks.wait_for(lambda: hang_in(tmp_path))
    assert hang["ranks"] == [1] and "own GPU kernel" in hang["message"]


def test_without_nvml_python_before_large_kernels_is_not_taken_for_a_busy_device(tmp_path):
    report = run_on_gpus(GpuJob(steps=16, host=(Delay("forward", 130),), nvml=False), tmp_path).report
    assert report.device_busy is None and not report.healthy


def compiles_slowly():
    exec("import time; time.sleep(3)", {"__name__": "torch._inductor.compile_fx"})


def test_compiling_backward_on_autograds_thread_is_no_hang(tmp_path):
    delay = Delay("backward", start=6, stop=7, action=compiles_slowly)
    report = run_on_gpus(GpuJob(steps=10, host=(delay,), options={"hang_timeout": 1}), tmp_path).report
    assert "hang" not in [finding.rule for finding in report.findings]
