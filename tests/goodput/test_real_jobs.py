"""Real jobs that are killed, hang and resume, beside a stopwatch."""

import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import scaleguard
from scaleguard import read_goodput, read_report
from scaleguard.live.hang_exit import EXIT_STATUS
from tests.goodput import job as program
from tests.launchers.launching import on_machines, runs_under, torchrun
from tests.support.automatic import switch_on
from tests.support.endpoint import SECRET, endpoint
from tests.support.ranks import Ranks, free_port


def plan(folder, **fields):
    (folder / "plan.json").write_text(json.dumps(fields))


def timed_torchrun(index, arguments):
    began = time.time()
    torchrun(index, arguments)
    return time.time() - began


@pytest.mark.long
def test_a_torchrun_job_that_is_killed_twice_and_hangs_once(tmp_path):
    faults = [["kill", 55, 1], ["hang", 90, 1], ["kill", 150, 0]]
    with endpoint() as server:
        options = {"hang_timeout": 2, "on_hang": "exit", "webhook": server.url, "sinks": ["tensorboard"]}
        options["warmup_steps"] = 1  # The stopwatch knows no warm-up, beyond starting inside the first step.
        plan(tmp_path, steps=170, save_every=40, faults=faults, options=options)
        arguments = f"--master-port={free_port()}", "--nproc-per-node=2", "--max-restarts=3"
        [wall_s], [output] = on_machines(
            timed_torchrun, [{}], tmp_path, [(*arguments, program.__file__, ".")]
        )
    job, (useful_s, repeated) = read_goodput(tmp_path / "runs"), program.stopwatch(tmp_path)
    assert [one.state for one in job.attempts] == ["killed", "hung", "killed", "finished"]
    assert [one.first_step for one in job.attempts] == [0, 40, 80, 120]
    # The stopwatch takes whole steps, and so includes what a finding has cost them.
    assert job.goodput + job.lost_s["findings"] / job.wall_s == pytest.approx(useful_s / wall_s, abs=0.03)
    assert job.attempts[1].repeated_steps == 10 and 10 <= job.repeated_steps <= repeated == 55
    assert job.lost_s["hangs"] >= 2 and job.checkpoints.save_s >= 0.1

    events = [(post["event"], post.get("rule")) for post in server.posts]
    assert events.count(("restarted", None)) == 2
    hang = events.index(("opened", "hang"))
    assert server.posts[hang]["ranks"] == [1] and events[hang + 1] == ("failed", None)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "runs").rglob("*") if path.is_file())
    assert SECRET.encode() not in stored and SECRET not in output
    board = EventAccumulator(f"{job.attempts[-1].run_dir}/tensorboard").Reload()
    assert board.Scalars("scaleguard.efficiency/goodput")[-1].value == pytest.approx(job.goodput, abs=0.005)


def by_hand(rank, folder):
    program.main(folder)


@pytest.mark.parametrize(
    ("trainer", "optimizer", "repeats"),
    [("lightning", "SGD", 7), ("ignite", "SGD", 7), ("watch", "AdamW", 7), ("watch", "SGD", None)],
)
def test_a_hung_job_that_is_run_again_by_hand(trainer, optimizer, repeats, tmp_path):
    options = {"hang_timeout": 0.5, "on_hang": "exit"}
    fields = {"steps": 30, "step_s": 0.005, "save_every": 10, "save_s": 0, "faults": [["hang", 17, 0]]}
    plan(tmp_path, trainer=trainer, optimizer=optimizer, options=options, **fields)
    for status in (EXIT_STATUS, 0):
        with Ranks(by_hand, 1, tmp_path) as ranks:
            ranks.wait_for(lambda: ranks.processes[0].exitcode is not None)
            assert ranks.processes[0].exitcode == status, ranks.output(0)
    job = read_goodput(tmp_path / "runs")
    assert [one.state for one in job.attempts] == ["hung", "finished"] and job.repeated_steps == repeats
    assert job.attempts[1].last_step == (repeats and 30)


UNCHANGED = """
import os, sys, time, torch
from safetensors.torch import load_file, save_file

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
is_resumed = os.path.exists("weights")
if is_resumed:
    optimizer.step()  # torch.distributed.checkpoint does so before it loads.
    model.load_state_dict(load_file("weights"))
    if os.path.exists("state"):
        optimizer.load_state_dict(torch.load("state"))
for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(30, 4)), 10 * is_resumed + 1):
    model(batch).sum().backward()
    optimizer.step()
    if step == 10:
        save_file(model.state_dict(), "weights")
        if "state" in sys.argv:
            torch.save(optimizer.state_dict(), "state")
    if step == 17 and not is_resumed:
        time.sleep(600)
    if step == 20:
        break
time.sleep(1.5)
"""


def run_unchanged(rank, folder, saves):
    os.chdir(folder)
    sys.argv = ["train.py", saves]
    switch_on(folder / "runs", hang_timeout=0.5, on_hang="exit")
    runpy.run_path("train.py", run_name="__main__")


@pytest.mark.parametrize(("saves", "repeats"), [("state", 6), ("weights", None)])
def test_an_unchanged_loop_hangs_after_its_update_but_not_after_its_end(saves, repeats, tmp_path):
    (tmp_path / "train.py").write_text(UNCHANGED)
    for status in (EXIT_STATUS, 0):
        with Ranks(run_unchanged, 1, tmp_path, saves) as ranks:
            ranks.wait_for(lambda: ranks.processes[0].exitcode is not None)
            assert ranks.processes[0].exitcode == status, ranks.output(0)
    job = read_goodput(tmp_path / "runs")
    assert [one.state for one in job.attempts] == ["hung", "finished"] and job.repeated_steps == repeats


def stuck(rank, folder, where, url):
    guard = scaleguard.watch(output_dir=folder, sinks=[], hang_timeout=1, on_hang="exit", webhook=url)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    if where == "set-up":
        time.sleep(600) if rank else torch.distributed.barrier()
    with guard:
        for step, batch in enumerate(guard.steps(torch.randn(99, 2, 4) + rank)):
            if step == 20 and where == "frozen" and rank == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600 if step == 20 else 0.04)  # As under NCCL, no rank notices that another has gone.
            model(batch).sum().backward()


@pytest.mark.parametrize(("where", "ended"), [("step", [0, 1]), ("set-up", [0]), ("frozen", [1])])
def test_a_hang_ends_the_ranks_without_a_launcher_after_it_is_told(where, ended, tmp_path):
    with endpoint() as server, Ranks(stuck, 2, tmp_path, where, server.url) as ranks:
        ranks.wait_for(lambda: all(ranks.processes[rank].exitcode is not None for rank in ended))
        assert [ranks.processes[rank].exitcode for rank in ended] == [EXIT_STATUS] * len(ended)
        told = [sum("[hang]" in said.text for said in ranks.said(rank)) for rank in range(2)]
    assert told == [where != "frozen", where == "frozen"]
    [post] = [post for post in server.posts if post.get("rule") == "hang"]
    assert post["ranks"] == [1] * (where == "set-up")
    [run] = runs_under(tmp_path)
    if where == "frozen":
        assert Path(run, "hang-rank-1.json").exists()
    else:
        assert "ended the hung job" in read_report(run).verdict
        assert read_goodput(run).attempts[0].state == "hung"
