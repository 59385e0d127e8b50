"""Real jobs that hang: the diagnosis comes while they are still stuck."""

import os
import signal
import time
from dataclasses import replace

import pytest
import torch.distributed as dist

from scaleguard import read_report
from tests.support.jobs import TRAINERS, Delay, Job, hang_in, run_job, started, train
from tests.support.ranks import Ranks

both_trainers = pytest.mark.parametrize("trainer", TRAINERS)


def hanging(trainer="ignite", world_size=2, *delays):
    return Job(
        trainer, world_size, 12, forward_ms=20, backward_ms=20, delays=delays, options={"hang_timeout": 1}
    )


def stuck_in_my_code():
    time.sleep(600)


@pytest.mark.parametrize(("trainer", "rank", "phase"), [("ignite", 0, "forward"), ("lightning", 2, "data")])
def test_a_stuck_rank_is_the_culprit(trainer, rank, phase, tmp_path):
    job = hanging(trainer, 3, Delay(phase, ranks=(rank,), start=7, action=stuck_in_my_code))
    with started(job, tmp_path) as ranks:
        hang = ranks.wait_for(lambda: hang_in(tmp_path))
        assert all(process.is_alive() for process in ranks.processes)
        # Another thread writes the report, which may come before the log's line.
        ranks.wait_for(lambda: "in stuck_in_my_code" in ranks.output(0))
        ranks.wait_for(
            lambda: read_report(tmp_path).findings[0].evidence["idle_s"] > hang["evidence"]["idle_s"]
        )
    assert (hang["ranks"], hang["phase"], hang["evidence"]["kind"]) == ([rank], phase, "stuck-rank")
    others = [other for other in range(3) if other != rank]
    assert [stack["ranks"] for stack in hang["evidence"]["stacks"]] == [[rank], others]
    frames, own = (hang["evidence"]["stacks"][0][key] for key in ("frames", "own"))
    assert own[-1] == len(frames) - 1 and frames[-1].endswith("in stuck_in_my_code")
    assert any(frame.endswith("in _bootstrap") for frame in frames)
    assert "wait in the gradient all-reduce, during backward, at step 8" in hang["message"]
    assert read_report(tmp_path).findings[0].rule == "hang"
    assert "stuck_in_my_code" not in [one.function for one in read_report(tmp_path).functions]


def test_it_says_when_progress_resumes(tmp_path):
    result = run_job(hanging("ignite", 2, Delay("callbacks", 3000, ranks=(1,), start=7, stop=8)), tmp_path)
    began, ended = (text for text in result.warnings() if "[hang]" in text)
    assert "Rank 1" in began and "Progress resumed after 3 s" in ended
    assert [f.severity for f in result.report.findings if f.rule == "hang"] == ["info"]


@both_trainers
def test_a_long_validation_that_moves_is_no_hang(trainer, tmp_path):
    result = run_job(hanging(trainer), tmp_path, validate_for_long)
    assert not [text for rank in (0, 1) for text in result.warnings(rank) if "[hang]" in text]


def validate_for_long(rank, job, output_dir):
    from ignite.engine import Engine, Events

    from tests.support.trainers import build

    training = build(replace(job, delays=(Delay("validation", 50, ranks=(0,), every=8),)), rank, output_dir)
    if job.trainer == "ignite":
        evaluator = Engine(lambda *_: time.sleep(0.05 * (rank == 0)))
        training.engine.add_event_handler(
            Events.ITERATION_COMPLETED(once=8), lambda: evaluator.run(range(50))
        )
    else:
        training.validation_batches = training.arguments["limit_val_batches"] = 50
    return training.run()


def test_ranks_in_different_collectives(tmp_path):
    with started(hanging("ignite", 3), tmp_path, one_takes_another_collective) as ranks:
        hang = ranks.wait_for(lambda: hang_in(tmp_path))
    assert (hang["evidence"]["kind"], hang["ranks"]) == ("different-collectives", [1])
    assert "Rank 1 waits in barrier" in hang["message"]


def one_takes_another_collective(rank, job, output_dir):
    group = dist.new_group()
    stray = Delay("forward", ranks=(1,), start=7, action=lambda: dist.barrier(group))
    train(rank, replace(job, delays=(stray,)), output_dir)


def fewer_batches(rank, job, output_dir, short):
    train(rank, replace(job, steps=job.steps - 3 * (rank == short)), output_dir)
    time.sleep(600)


@pytest.mark.parametrize("short", [0, 1])
def test_different_batch_counts(short, tmp_path):
    with started(hanging(), tmp_path, fewer_batches, short) as ranks:
        hang = ranks.wait_for(lambda: hang_in(tmp_path, "*/report.json" if short else "*/hang-rank-1.json"))
    assert hang["ranks"] == [short] and "batch" in hang["message"]


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def test_a_frozen_rank_is_named(tmp_path):
    with started(
        hanging("lightning", 3, Delay("forward", ranks=(1,), start=9, action=freeze)), tmp_path
    ) as ranks:
        hang = ranks.wait_for(lambda: hang_in(tmp_path))
    assert (hang["evidence"]["kind"], hang["ranks"]) == ("silent", [1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("end", [freeze, die])
def test_without_rank_0_the_survivors_speak_for_themselves(end, tmp_path):
    # gloo would raise at once when a peer dies. NCCL hangs, and so does rank 1 here.
    delays = (
        Delay("forward", ranks=(0,), start=9, action=end),
        Delay("forward", ranks=(1,), start=9, action=stuck_in_my_code),
    )
    with started(hanging("ignite", 2, *delays), tmp_path) as ranks:
        hang = ranks.wait_for(lambda: hang_in(tmp_path, "*/hang-rank-1.json"))
        ranks.wait_for(lambda: "in stuck_in_my_code" in ranks.output(1))
        assert ranks.processes[1].is_alive()
    assert "rank 0 or the job's store is dead" in hang["message"]
    assert hang["ranks"] == ([0] if end is die else [])


def with_a_store_beside_the_network(rank, job, output_dir, hosts):
    import subprocess

    def cut_the_link():
        subprocess.run(
            ["tc", "qdisc", "replace", "dev", hosts[0].interface, "root", "pfifo", "limit", "0"], check=True
        )

    store = dist.FileStore(str(output_dir / "store"), 2)
    delays = (Delay("forward", ranks=(1,), start=7, stop=8, action=cut_the_link),)
    train(rank, replace(job, delays=delays, options={**job.options, "store": store}), output_dir)


def test_all_ranks_in_one_collective_points_at_the_network(hosts_available, tmp_path):
    from tests.support.hosts import namespace_hosts

    with (
        namespace_hosts(2) as hosts,
        Ranks(with_a_store_beside_the_network, 2, hanging(), tmp_path, hosts, hosts=hosts) as ranks,
    ):
        hang = ranks.wait_for(lambda: hang_in(tmp_path))
    assert (hang["evidence"]["kind"], hang["ranks"]) == ("same-collective", [])
