"""Real Horovod jobs on loopback. `make horovod` builds Horovod and runs these; `make test` does not."""

import json
import re
import sys
from pathlib import Path

import pytest

from scaleguard import read_report
from tests.launchers.launching import assert_blames, command, only_report, runs_under
from tests.support.ranks import free_port

GRADIENT_BYTES = 4 * (99 + 1) * 10


def horovodrun(folder, ranks=2, variables=None, **plan):
    launcher = "-m", "horovod.runner.launch", "--gloo", "-np", ranks, "-H", f"localhost:{ranks}"
    job = sys.executable, Path(__file__).with_name("horovod_job.py"), json.dumps(plan)
    output = command(*launcher, *job, cwd=folder, **variables or {})
    assert "Training is not affected" not in output
    return output


def assert_waits_for(report, slow):
    assert_blames(report, slow)
    assert report.steps == 30 and not report.unmeasured
    late = report.ranks[slow].phases_ms
    for rank in report.ranks:
        phases = rank.phases_ms
        # Horovod's ranks spin while they wait, so a third one on two cores delays the others.
        margin_ms = 6 if report.world_size == 2 else 20
        assert phases["wait"] == pytest.approx(0 if rank.rank == slow else 40, abs=margin_ms)
        assert late["forward"] - phases["forward"] == pytest.approx(0 if rank.rank == slow else 40, abs=4)
        assert 0 < phases["comm"] < 35 and phases["optimizer"] < 4
        assert sum(phases.values()) == pytest.approx(report.step_ms, rel=0.03)


def test_a_straggler_is_blamed_and_the_weights_are_as_without_scaleguard(tmp_path):
    guarded = horovodrun(tmp_path, slow_rank=1)
    report = only_report(tmp_path)
    assert_waits_for(report, 1)
    assert report.gradient_bytes == GRADIENT_BYTES
    assert list((tmp_path / "scaleguard_logs").iterdir()) == runs_under(tmp_path)
    plain = horovodrun(tmp_path, variables={"SCALEGUARD": 0})
    weights = re.findall(r"weights (\S+)", guarded + plain)
    assert len(weights) == 4 and len(set(weights)) == 1


@pytest.mark.parametrize(
    "plan",
    [
        {"first_collective": "all_reduce"},
        {"first_collective": "async"},
        {"first_collective": "barrier"},
        {"first_collective": "process set", "ranks": 3, "options": {"ignore": ["cpu-oversubscribed"]}},
        {"optimizer": "clipped"},
        {"optimizer": "accumulating"},
    ],
    ids=lambda plan: next(iter(plan.values())),
)
def test_the_wait_is_found_wherever_it_lands(plan, tmp_path):
    horovodrun(tmp_path, slow_rank=0, **plan)
    assert_waits_for(only_report(tmp_path), 0)


def test_a_healthy_job_gets_no_warning_and_compression_halves_the_bytes(tmp_path):
    horovodrun(tmp_path, optimizer="fp16")
    report = only_report(tmp_path)
    assert report.healthy and report.gradient_bytes == GRADIENT_BYTES // 2


@pytest.mark.parametrize("named_store", [False, True])
def test_two_runs_in_a_row_through_a_folder_or_through_a_named_store_without_a_shared_disk(
    named_store, tmp_path
):
    options = {"store": f"127.0.0.1:{free_port()}"} if named_store else {}
    horovodrun(tmp_path, slow_rank=1, runs=2, own_disks=named_store, options=options)
    first, second = map(read_report, runs_under(tmp_path))
    assert_waits_for(first, 1)
    assert_waits_for(second, 1)


def test_without_a_shared_disk_or_a_store_it_says_what_to_pass(tmp_path):
    horovodrun(tmp_path, slow_rank=1, own_disks=True)
    [finding] = only_report(tmp_path).findings
    assert finding.rule == "missing-ranks" and "store=" in finding.fix


def test_an_optimizer_that_is_not_wrapped(tmp_path):
    horovodrun(tmp_path, optimizer="plain")
    finding = only_report(tmp_path).findings[0]
    assert finding.rule == "no-gradient-sync" and "auto_optim" in finding.fix


def test_a_hang_names_the_rank_that_never_came(tmp_path):
    horovodrun(tmp_path, stuck_at=15, options={"hang_timeout": 1})
    [hang] = [finding for finding in only_report(tmp_path).findings if finding.rule == "hang"]
    assert hang.ranks == [1]
