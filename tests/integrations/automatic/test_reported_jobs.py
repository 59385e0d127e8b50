"""Faults that users have reported, and their look-alikes, in scripts that know nothing of ScaleGuard."""

import os
import threading
import time
import zlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

import scaleguard
from scaleguard import read_report
from tests.launchers.launching import runs_under
from tests.support.automatic import switch_on
from tests.support.jobs import hang_in
from tests.support.ranks import Ranks, run_ranks


class Network(nn.Linear):
    def __init__(self, seconds=0.0, dropout=0.0):
        super().__init__(8, 8)
        self.seconds, self.dropout = seconds, dropout

    def forward(self, x):
        time.sleep(self.seconds)
        return nn.functional.dropout(super().forward(x), self.dropout).square().mean()


def loader(steps):
    rows = torch.randn(4 * steps * int(os.environ.get("WORLD_SIZE", 1)), 8, generator=torch.Generator())
    return DataLoader(
        rows, 4, sampler=DistributedSampler(rows, shuffle=False) if dist.is_initialized() else None
    )


def train(network, steps, epochs=1, on_step=lambda at: None, on_epoch=lambda: None):
    model = DDP(network) if dist.is_initialized() else network
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.01), loader(steps)
    for _ in range(epochs):
        for at, batch in enumerate(batches):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
            on_step(at)
        on_epoch()


def one_after_another(rank, folder, job, variants):
    switch_on(folder, ignore="slower-than-before")
    results = [job(rank, variant) for variant in variants]
    torch.optim.SGD(Network().parameters())  # An optimizer for new weights ends the last run.
    return results


def reports_of(job, variants, folder, world_size=2):
    results = run_ranks(one_after_another, world_size, folder, job, variants)[0]
    return [read_report(run) for run in runs_under(folder)], results


def by_rule(report):
    return {finding.rule: finding for finding in report.findings}


def plan_in_python(until):
    while not until.is_set():
        sum(number * number for number in range(1000))


def compress_natively(until):
    data = os.urandom(2**21)
    while not until.is_set():
        zlib.compress(data)


def with_a_thread(rank, work):
    until = threading.Event()

    def on_step(at):
        if at == 4 and rank == 0:
            until.clear()
            threading.Thread(target=work, args=[until]).start()
        elif at == 10:
            until.set()

    train(Network(0.02), 20, 3, on_step)


@pytest.mark.serial
@pytest.mark.parametrize(("world_size", "rule", "ranks"), [(2, "straggler", [0]), (1, "slow-callback", [])])
def test_a_thread_that_holds_the_gil_is_named_and_one_in_native_code_is_not(
    world_size, rule, ranks, tmp_path
):
    (held, free), _ = reports_of(with_a_thread, [plan_in_python, compress_natively], tmp_path, world_size)
    [finding] = [one for one in held.findings if one.evidence.get("cause") == "gil"]
    assert (finding.rule, finding.ranks, finding.until_step) == (rule, ranks, None)
    assert finding.code[0].function == "plan_in_python" and "holds the GIL" in finding.message
    assert not any("GIL" in one.message for one in free.findings)


def write_parts(table, clone):
    time.sleep(0.05)  # It gathers what is to be saved.
    for at, row in enumerate(table):
        torch.save(row.clone() if clone else row, f"{at}.pt")
        time.sleep(0.01)  # It uploads the file.


def score_the_epoch():
    time.sleep(0.25)


def with_checkpoints(rank, clone):
    network, took = Network(0.01), []
    network.register_buffer("table", torch.zeros(16, 4096))

    def on_epoch():
        began = time.perf_counter()
        write_parts(network.table, clone)
        took.append(time.perf_counter() - began)

    train(network, 8, 6, on_epoch=on_epoch)
    return sum(took)


@pytest.mark.timed
def test_a_checkpoint_lasts_as_long_as_its_function_and_is_set_beside_the_model(tmp_path):
    (views, clones), took = reports_of(with_checkpoints, [False, True], tmp_path, 1)
    for report, seconds in zip((views, clones), took, strict=True):
        assert report.wall_time_s["checkpoints"] == pytest.approx(seconds, rel=0.1)
        assert by_rule(report)["slow-callback"].code[0].function == "write_parts"
    bloated, sound = (by_rule(report)["slow-callback"] for report in (views, clones))
    assert "16 times the size of the weights" in bloated.message and bloated.fix.startswith("Clone")
    assert "1 times the size of the weights" in sound.message and "Clone" not in sound.fix


def with_other_work_before_saving(rank, _):
    network = Network(0.01)

    def save():
        torch.save(network.state_dict(), "last.pt")

    train(network, 8, 6, on_epoch=lambda: (score_the_epoch(), save()))


def test_other_work_beside_a_save_is_no_checkpoint(tmp_path):
    [report], _ = reports_of(with_other_work_before_saving, [None], tmp_path, 1)
    finding = by_rule(report)["slow-callback"]
    assert (finding.phase, finding.code[0].function) == ("other", "score_the_epoch")
    assert report.wall_time_s["checkpoints"] < 0.25


def with_leaks(rank, _):
    kept, files, stop = [], [], threading.Event()

    def on_step(_):
        kept.append(torch.ones(250_000))
        files.append(open(os.devnull))  # noqa: SIM115
        threading.Thread(target=stop.wait).start()

    train(Network(0.03), 110, on_step=on_step)
    kept.clear()
    stop.set()
    for file in files:
        file.close()
    time.sleep(0.5)


def test_leaks_of_memory_descriptors_and_threads_stand_although_the_job_frees_them_at_its_end(tmp_path):
    [report], _ = reports_of(with_leaks, [None], tmp_path, 1)
    memory, handles = (one.evidence for one in report.findings if one.rule == "memory-growth")
    rates = memory["bytes_per_step"] / 1e6, handles["descriptors_per_step"], handles["threads_per_step"]
    assert rates == pytest.approx((1, 1, 1), rel=0.15)


def with_dropout(rank, variant):
    seed, dropout = variant
    network = Network(dropout=dropout)
    torch.manual_seed(seed * rank)
    train(network, 8)


def test_a_shared_seed_is_information_and_only_where_the_step_draws(tmp_path):
    reports, _ = reports_of(with_dropout, [(0, 0.5), (1, 0.5), (0, 0.0)], tmp_path)
    hints = [by_rule(report).get("shared-seed") for report in reports]
    assert (hints[0].severity, hints[0].ranks, hints[1:]) == ("info", [], [None, None])


def ask_the_judge():
    time.sleep(0.03)


def count_by_hand():
    until = time.thread_time() + 0.03
    while time.thread_time() < until:
        pass


def with_a_reward(rank, reward):
    network = Network()
    network.register_forward_hook(lambda *_: reward())
    train(network, 30)


@pytest.mark.timed
def test_a_step_that_is_blocked_says_so_in_the_verdict_and_every_summary_has_its_functions(tmp_path):
    with Ranks(one_after_another, 1, tmp_path, with_a_reward, [ask_the_judge, count_by_hand]) as ranks:
        ranks.results()
        tables = ranks.output(0).split("Milliseconds a step, by function")[1:]
    blocked, computing = map(read_report, runs_under(tmp_path))
    assert by_rule(blocked)["blocked-step"].severity == "info" and "blocked-step" not in by_rule(computing)
    assert blocked.healthy and "of each step is blocked in ask_the_judge" in blocked.verdict
    assert [table.splitlines()[3].split()[0] for table in tables] == ["ask_the_judge", "count_by_hand"]


def with_a_closure(rank, _):
    network = Network(0.02)
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    for batch in loader(16):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := network(batch)).backward()
            return loss

        optimizer.step(closure)


def test_a_forward_pass_inside_a_closure_is_forward(tmp_path):
    [report], _ = reports_of(with_a_closure, [None], tmp_path, 1)
    phases = report.ranks[0].phases_ms
    assert phases["forward"] >= 20 > 2 * phases["optimizer"]


def with_a_skipped_batch(rank, folder, how):
    model = DDP(Network())
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.01), loader(12)

    def loop(batches):
        for epoch in range(2):
            for at, batch in enumerate(batches()):
                # All ranks skip batch 2.
                if at != 2 and (rank, epoch, at) != (1, 1, 11 if how == "the last" else 5):
                    model(batch).backward()
                    optimizer.step()
            dist.barrier()

    if how == "watched":
        with scaleguard.watch(model, output_dir=folder, sinks=[], hang_timeout=1) as guard:
            loop(lambda: guard.steps(batches))
    else:
        switch_on(folder, hang_timeout=1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loop(lambda: batches)


@pytest.mark.parametrize(("how", "batch"), [("found", 5), ("watched", 5), ("the last", 11)])
def test_a_rank_that_skips_a_backward_pass_is_told_so(how, batch, tmp_path):
    with Ranks(with_a_skipped_batch, 2, tmp_path, how) as ranks:
        hang = ranks.wait_for(lambda: hang_in(tmp_path))
    assert (hang["ranks"], hang["evidence"]["kind"]) == ([1], "skipped-backward")
    assert f"batch {batch} of epoch 1" in hang["message"] and "on all ranks or on none" in hang["fix"]
