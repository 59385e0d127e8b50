"""Real jobs whose faults come late, end or grow, and whose disk or store fails for a while."""

import itertools
import os
import resource
import signal
import time
from dataclasses import replace

import pytest
import torch.distributed as dist

from scaleguard import read_report
from tests.support.jobs import Delay, Job, run_job, train
from tests.support.relay import Relay

pytestmark = pytest.mark.timed


def blame(finding):
    return finding.rule, finding.ranks, finding.phase


def test_a_rank_that_turns_slow_in_the_last_steps(tmp_path):
    delay = Delay("forward", 40, (1,), start=305)
    job = Job("plain", steps=330, forward_ms=5, backward_ms=10, delays=(delay,))
    [(finding, _), *_] = run_job(job, tmp_path).report.problems
    assert blame(finding) == ("straggler", [1], "forward") and finding.severity != "info"
    assert finding.since_step == pytest.approx(306, abs=3) and finding.until_step is None
    assert read_report(tmp_path).findings[0] == finding


def test_a_fault_that_has_ended_keeps_its_steps(tmp_path):
    job = Job(steps=130, forward_ms=10, backward_ms=15, delays=(Delay("data", 40, (0,), start=30, stop=70),))
    finding = run_job(job, tmp_path).report.findings[0]
    assert blame(finding) == ("straggler", [0], "data")
    assert (finding.since_step, finding.until_step) == pytest.approx((31, 70), abs=4)


def with_a_callback_that_grows(rank, job, output_dir):
    steps = itertools.count()
    delay = Delay("callbacks", action=lambda: time.sleep(0.0012 * next(steps)))
    return train(rank, replace(job, delays=(delay,)), output_dir)


def test_a_callback_that_creeps_is_named_with_its_slope(tmp_path):
    report = run_job(Job("lightning", steps=80), tmp_path, with_a_callback_that_grows).report
    [creep] = [finding for finding in report.findings if finding.rule == "slowdown"]
    assert creep.phase == "callbacks" and "Planted.on_train_batch_end" in creep.message
    assert creep.evidence["slope_ms_per_step"] == pytest.approx(1.2, rel=0.2)
    assert sum(finding.severity != "info" for finding, _ in report.problems) == 1


def with_a_disk_that_is_full_for_a_while(rank, job, output_dir):
    def limit(size):
        return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    full, freed = limit(1500), limit(resource.RLIM_INFINITY)
    delays = Delay("data", start=10, action=full), Delay("data", start=35, action=freed)
    return train(rank, replace(job, delays=delays), output_dir)


def test_a_passing_error_of_the_disk_loses_nothing(tmp_path):
    result = run_job(Job(steps=60), tmp_path, with_a_disk_that_is_full_for_a_while)
    [fault] = result.faults()
    assert "File too large" in fault and any("has lost nothing" in said.text for said in result.said[0])
    stored = read_report(tmp_path)
    assert (stored.steps, stored.notes, stored.ranks) == (60, [], result.report.ranks)


def with_a_store_that_is_cut_off(rank, job, output_dir, kept_bytes):
    from scaleguard.exchange import sender

    sender.MAX_PACKET_BYTES = kept_bytes
    server = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False) if rank == 0 else None
    dist.broadcast_object_list(port := [server and server.port])
    relay = Relay(port[0])
    delays = Delay("data", start=15, stop=16, action=relay.cut), Delay("data", start=45, action=relay.restore)
    options = {"store": dist.TCPStore("127.0.0.1", relay.port)}
    trained = train(rank, replace(job, delays=delays, options=options), output_dir)
    dist.barrier()
    return trained


@pytest.mark.parametrize(("kept_bytes", "loses"), [(2**20, False), (4000, True)])
def test_measuring_goes_on_after_the_store_was_away_and_says_what_was_lost(kept_bytes, loses, tmp_path):
    result = run_job(Job(steps=100), tmp_path, with_a_store_that_is_cut_off, kept_bytes)
    report = result.report
    for rank in (0, 1):
        assert len(result.faults(rank)) == 1 and any("store back" in said.text for said in result.said[rank])
    missing = 100 - report.ranks[1].steps
    assert report.steps == 100 and not result.serious and missing < 90 and bool(missing) == loses
    assert any(f"{missing} steps of rank 1 did not reach rank 0" in note for note in report.notes) == loses
