"""Runs that end by an exception or by SIGTERM, and where a whole job's time goes."""

import functools
import json
import multiprocessing
import os
import signal
import time

import psutil
import pytest
import torch

from scaleguard import read_report
from tests.launchers.launching import in_process
from tests.support.guilty import Guilty
from tests.support.jobs import EVERY_LOOP, Delay, Job, run_job, started, train
from tests.support.tiny import fit
from tests.support.trainers import build


def job(trainer, *delays, **fields):
    return Job(trainer, forward_ms=10, backward_ms=10, delays=delays, **fields)


def written_report(ranks, folder):
    ranks.wait_for(lambda: None not in [process.exitcode for process in ranks.processes] or None)
    [path] = folder.glob("*/report.json")
    report = json.loads(path.read_text())
    assert read_report(folder).verdict == report["verdict"] and report["healthy"] is not True
    return report


def fail():
    raise OverflowError("a secret")


def catching(rank, job, output_dir):
    try:
        train(rank, job, output_dir)
    except Exception:
        os._exit(3)


@pytest.mark.parametrize("trainer", EVERY_LOOP)
def test_an_exception_is_told_with_its_rank_and_step(trainer, tmp_path):
    with started(
        job(trainer, Delay("forward", ranks=(1,), start=15, action=fail)), tmp_path, catching
    ) as ranks:
        report = written_report(ranks, tmp_path)
    assert "Ended in an exception on rank 1 at step 16: OverflowError." in report["verdict"]
    assert not any("secret" in path.read_text() for path in tmp_path.glob("*/*.json"))


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def without_a_traceback(rank, job, output_dir):
    try:
        train(rank, job, output_dir)
    except SystemExit:
        os._exit(143)


def test_lightnings_own_handling_of_sigterm_is_told(tmp_path):
    terminated = job("lightning", Delay("forward", start=15, action=terminate), world_size=1)
    with started(terminated, tmp_path, without_a_traceback) as ranks:
        report = written_report(ranks, tmp_path)
        assert ranks.processes[0].exitcode == 143
    assert "Ended by SIGTERM on rank 0 at step 1" in report["verdict"] and report["steps"] in (15, 16)


def test_sigterm_kills_a_rank_that_waits_in_a_collective(tmp_path):
    waiting = job(
        "ignite", Delay("forward", 600_000, ranks=(1,), start=15, action=(tmp_path / "stuck").touch)
    )
    with started(waiting, tmp_path) as ranks:
        ranks.wait_for((tmp_path / "stuck").exists)
        time.sleep(0.5)
        ranks.processes[0].terminate()
        ranks.processes[0].join(10)
        assert ranks.processes[0].exitcode == -signal.SIGTERM
    assert "The job died at step" in read_report(tmp_path).verdict


def with_children_and_a_handler(folder):
    codes, heard = [], []

    def after_step(_):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join(20)
        codes.append(child.exitcode)
        if len(codes) == 6:
            earlier = signal.signal(
                signal.SIGTERM, lambda *given: heard.append(callable(earlier) and earlier(*given))
            )
            terminate()

    fit("plain", torch.randn(6, 4, 8), folder, after_step=after_step)
    return codes, len(heard), signal.set_wakeup_fd(-1)


def test_a_childs_sigterm_and_the_programs_own_handler_are_left_alone(tmp_path):
    (codes, heard, descriptor), _ = in_process(with_children_and_a_handler, tmp_path, tmp_path)
    assert codes == [-signal.SIGTERM] * 6 and heard == 1 and descriptor == -1


def slow_start(rank, job, output_dir):
    training = build(job, rank, output_dir)
    read_annotations = Guilty("query_database", 10_000 * rank)
    if job.trainer == "lightning":
        type(training.module).setup = lambda *_, **__: read_annotations()
    else:
        from ignite.engine import Events

        training.engine.add_event_handler(Events.STARTED, lambda: read_annotations())
    return training.run(), time.clock_gettime(time.CLOCK_BOOTTIME) - (
        psutil.Process().create_time() - psutil.boot_time()
    )


@pytest.mark.timed
@pytest.mark.parametrize("trainer", ["lightning", "ignite"])
def test_a_slow_start_is_named_and_the_parts_add_up(trainer, tmp_path):
    (trained, seconds), _ = run_job(
        job(trainer, Delay("validation", 200, every=10)), tmp_path, slow_start
    ).ranks
    parts, [finding] = (
        trained.report.wall_time_s,
        [f for f in trained.report.findings if f.rule == "slow-start"],
    )
    assert (finding.ranks, finding.code[0].function, finding.severity) == ([1], "query_database", "critical")
    assert "query_database (guilty.py:" in finding.message and 9.5 / seconds < finding.cost < 1
    assert sum(parts.values()) == pytest.approx(seconds, abs=1.5)
    assert parts["setup"] > 9.5 and 0.6 <= parts["validation"] < 1.2 and 0.5 < parts["steps"] < 3
    assert read_report(tmp_path).wall_time_s == parts


def hold_the_gil(path):
    path.touch()
    sum(range(10**12))


def test_sigterm_kills_a_process_that_holds_the_gil(tmp_path):
    delay = Delay("forward", start=6, action=functools.partial(hold_the_gil, tmp_path / "stuck"))
    with started(job("plain", delay, world_size=1), tmp_path) as ranks:
        ranks.wait_for((tmp_path / "stuck").exists)
        ranks.processes[0].terminate()
        ranks.processes[0].join(10)
        assert ranks.processes[0].exitcode == -signal.SIGTERM
