"""Whatever goes wrong on our side costs one warning that names the cause, and the job goes on."""

import json
import os
import resource
import signal
import time
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from scaleguard import Finding, Rule, Sink, read_report
from tests.support.jobs import TRAINERS, Delay, Job, run_job, started, train

both_trainers = pytest.mark.parametrize("trainer", TRAINERS)


class Raises(Sink):
    def write(self, update):
        raise ConnectionError("the server said no")


class Blocks(Sink):
    def write(self, update):
        time.sleep(600)


class Keeps(Sink):
    def __init__(self, path):
        self.path = path

    def write(self, update):
        with self.path.open("a") as file:
            print(json.dumps([update.step, update.final, [f.rule for f in update.new_findings]]), file=file)


class Buggy(Rule):
    name = "buggy"

    def check(self, run):
        return 1 / 0


class Mine(Rule):
    name = "mine"

    def check(self, run):
        yield Finding(rule=self.name, severity="warning", message=f"{run.world_size} ranks.", fix="None.")


def assert_trained_at_full_speed(result, steps=20):
    """Steps take 45 ms, beside the time in which the machine gave a rank no core."""
    noise_ms = sum(rank.noise_ms for rank in result.ranks)
    for rank in result.ranks:
        assert len(rank.step_starts) == steps and rank.step_ms - noise_ms < 70
        assert max(end - start for start, end in pairwise(rank.step_starts[1:])) < 1.5
        assert rank.returned_at - rank.ended_at < 5.5


@pytest.mark.timed
@both_trainers
def test_an_unwritable_folder_a_sink_that_raises_and_a_buggy_rule(trainer, tmp_path):
    (tmp_path / "file").touch()
    options = {"sinks": [Raises(), Keeps(tmp_path / "kept"), "tensorboard"], "rules": [Buggy(), Mine()]}
    result = run_job(Job(trainer, steps=20, options=options), tmp_path / "file" / "logs")
    assert_trained_at_full_speed(result)
    causes = ["NotADirectoryError", "the server said no", "rule buggy: ZeroDivisionError"]
    assert [sum(cause in fault for fault in result.faults()) for cause in causes] == [1, 1, 1]
    assert len(result.faults()) == 3
    assert result.report.steps == 20 and result.report.run_dir is None
    updates = [json.loads(line) for line in (tmp_path / "kept").read_text().splitlines()]
    assert updates[-1][:2] == [20, True] and sum(new.count("mine") for _, _, new in updates) == 1


@pytest.mark.timed
def test_a_sink_that_blocks_holds_nothing_up(tmp_path):
    result = run_job(Job(steps=20, options={"sinks": [Blocks()], "rules": [Mine()]}), tmp_path)
    assert_trained_at_full_speed(result)
    [fault] = result.faults()
    assert "sink Blocks" in fault
    stored = read_report(tmp_path)
    assert stored.steps == 20 and [finding.rule for finding in stored.findings].count("mine") == 1


def on_a_disk_that_fills(rank, job, output_dir):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, resource.RLIM_INFINITY))

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    trained = train(rank, replace(job, delays=(Delay("data", start=10, action=fill),)), output_dir)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    return trained


@pytest.mark.timed
def test_a_disk_that_fills_keeps_what_was_written(tmp_path):
    result = run_job(Job(steps=20), tmp_path, on_a_disk_that_fills)
    assert_trained_at_full_speed(result)
    [fault] = result.faults()
    assert "cannot write the run folder" in fault and "File too large" in fault
    assert result.report.steps == 20 and read_report(tmp_path).world_size == 2


def with_a_store_that_dies(rank, job, output_dir):
    servers = [dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)] if rank == 0 else []
    port = [servers[0].port if servers else None]
    dist.broadcast_object_list(port)
    delays = (Delay("data", start=10, action=servers.clear),)
    options = {"store": dist.TCPStore("127.0.0.1", port[0])}
    return train(rank, replace(job, delays=delays, options=options), output_dir)


@pytest.mark.timed
def test_a_lost_store(tmp_path):
    result = run_job(Job("lightning", steps=20), tmp_path, with_a_store_that_dies)
    assert_trained_at_full_speed(result)
    for rank in (0, 1):
        [warning] = result.warnings(rank)
        assert "lost the job's store" in warning
    assert result.report.steps == 20 and not result.serious


def without_a_private_name(rank, job, output_dir):
    class Engine:
        run_backward = torch.autograd.Variable._execution_engine.run_backward

    torch.autograd.Variable._execution_engine = Engine()
    return train(rank, job, output_dir)


@pytest.mark.timed
def test_a_missing_private_name_loses_one_measurement(tmp_path):
    job = Job(steps=20, forward_ms=10, backward_ms=10, delays=(Delay("data", 20, ranks=(1,)),))
    result = run_job(job, tmp_path, without_a_private_name)
    assert_trained_at_full_speed(result)
    [fault] = result.faults()
    assert "queue_callback" in fault and "queue_callback" in result.report.unmeasured["comm"]
    assert result.report.ranks[1].phases_ms["data"] > 19
    assert not any(0 in finding.ranks for finding in result.report.findings)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_has_lost_only_its_last_seconds(how, tmp_path):
    marker = tmp_path / "step-50"
    with started(
        Job(steps=2000, delays=(Delay("data", start=50, action=marker.touch),)), tmp_path / "logs"
    ) as ranks:
        ranks.wait_for(marker.exists)
        for process in ranks.processes:
            os.kill(process.pid, how)
    report = read_report(tmp_path / "logs")
    assert 15 <= report.steps <= 60 and "The job died at step" in report.verdict
