"""The facts behind the rules, gathered from real jobs. `make accuracy` runs many more."""

import gc
import os
import subprocess
import sys

import pytest
import torch

from tests.support.jobs import EVERY_LOOP, Delay, Job, run_job
from tests.support.trainers import build

every_loop = pytest.mark.parametrize("trainer", EVERY_LOOP)


def rules(result):
    return {finding.rule for finding in result.serious}


@every_loop
def test_setup_mistakes_are_said_once_and_early(trainer, tmp_path):
    mistakes = {"data": "shuffled", "wrapper": "data-parallel", "anomaly": True, "find_unused": True}
    result = run_job(Job(trainer, steps=90, **mistakes), tmp_path)
    early = {"unsharded-data", "data-parallel-single-device", "debug-mode"}
    assert rules(result) >= early | {"unused-parameter-search"}
    for rule in early:
        [said] = [record for record in result.said[0] if f"[{rule}]" in record.text]
        assert said.at < result.ranks[0].ended_at


@pytest.mark.timed
@every_loop
def test_a_bypassed_wrapper_and_a_stream_that_workers_repeat(trainer, tmp_path):
    job = Job(trainer, steps=12, wrapper="bypassed", data="rank-sharded stream", workers=2)
    assert rules(run_job(job, tmp_path)) == {"no-gradient-sync", "unsharded-data"}


@pytest.mark.alone
@every_loop
def test_their_look_alikes(trainer, tmp_path):
    fine = {"data": "sharded stream", "workers": 2, "find_unused": True, "unused": True, "accumulate": 2}
    assert not run_job(Job(trainer, steps=26, **fine), tmp_path).warnings()


@pytest.mark.serial
@pytest.mark.parametrize(
    ("trainer", "fields", "cause"),
    [
        *((trainer, {"batch_tensors": 40}, "hand-over") for trainer in EVERY_LOOP),
        ("plain", {"worker_batch_ms": 150}, "slow-storage"),
    ],
)
def test_idle_workers_are_told_from_blocked_ones(trainer, fields, cause, tmp_path):
    job = Job(trainer, world_size=1, steps=20, forward_ms=15, backward_ms=15, workers=2, **fields)
    findings = {finding.rule: finding for finding in run_job(job, tmp_path).report.findings}
    assert findings["input-bound"].evidence["cause"] == cause


@pytest.mark.timed
@every_loop
def test_reducing_on_every_micro_batch_and_restarting_workers(trainer, tmp_path):
    job = Job(trainer, steps=8, epochs=3, accumulate=4, no_sync=False, workers=1, worker_start_ms=200)
    assert rules(run_job(job, tmp_path)) >= {"redundant-sync", "worker-restart"}


@pytest.mark.serial
def test_collections_and_a_synced_metric_are_named(hosts_available, tmp_path):
    pause = Delay("forward", ranks=(1,), action=gc.collect)
    # The metric is about 22% of a step, which is too little for a warning from fewer than ten timed steps.
    job = Job("lightning", steps=24, garbage=1_000_000, delays=(pause,), synced_bytes=600_000, rates=94e6)
    findings = {finding.rule: finding for finding in run_job(job, tmp_path).serious}
    assert findings["gc-pauses"].ranks == [1] and "straggler" not in findings
    assert "all_reduce in sync_metric (workload.py)" in findings["extra-collectives"].message


def with_a_new_shape_on_every_step(rank, job, output_dir):
    training = build(job, rank, output_dir)
    compiled = torch.compile(lambda x: x.sin().sum(), backend="aot_eager", dynamic=False)

    def compile_again(*_):
        step = training.plan.step
        compiled(torch.ones(step if step > 12 and step % 3 == 0 else 1))

    training.network.register_forward_pre_hook(compile_again)
    return training.run()


@pytest.mark.serial
def test_recompilation(tmp_path):
    job = Job(world_size=1, steps=32, forward_ms=40, backward_ms=0, options={"thresholds": {"info": 0.01}})
    findings = run_job(job, tmp_path, with_a_new_shape_on_every_step).report.findings
    assert "recompilation" in [finding.rule for finding in findings]


@pytest.mark.serial
def test_another_process_on_the_jobs_core(tmp_path):
    core = min(os.sched_getaffinity(0))
    job = Job("plain", 1, steps=50, forward_ms=0, backward_ms=0, matmuls=15, cores=(core,))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            os.sched_setaffinity(other.pid, {core})
            result = run_job(job, tmp_path)
        finally:
            other.kill()
    finding, waited = result.serious[0], result.ranks[0].withheld_ms / result.ranks[0].step_ms
    assert (
        finding.rule == "cpu-contention" and finding.cost == pytest.approx(waited, abs=0.1) and waited > 0.3
    )
