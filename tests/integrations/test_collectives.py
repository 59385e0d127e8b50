"""The kernels in torch's dispatcher, on real ranks: what they see, and that they harm nothing."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import scaleguard
from scaleguard.measure.core import budget
from tests.support import layouts
from tests.support.jobs import TRAINERS, Delay, Job, hang_in, run_job, train
from tests.support.leftovers import has_kernels
from tests.support.ranks import Ranks, run_ranks

CAN_TAKE_OUT = hasattr(torch.library, "get_kernel")


def watched(layout, folder, steps=12, **options):
    with scaleguard.watch(layout.model, output_dir=folder, sinks=[], **options) as guard:
        for batch in guard.steps(torch.rand(steps, 4, layouts.WIDTH) + layout.replica):
            layout.step(batch)
    return guard.report


def with_each_step(layout, action):
    return replace(layout, step=lambda batch: (layout.step(batch), action()))


def failing_collective(rank, folder):
    def fail():
        with pytest.raises(RuntimeError) as error:
            dist.all_reduce(torch.ones(2, dtype=torch.uint16))
        errors.add((error.type, str(error.value)))

    errors = set()
    fail()
    return watched(with_each_step(layouts.ddp(), fail), folder), errors


def test_a_backends_error_reaches_the_job_unchanged(tmp_path):
    report, errors = run_ranks(failing_collective, 2, tmp_path)[0]
    assert report.steps == 12 and len(errors) == 1


# torch 2.4 hangs if a group is destroyed while one of its threads frees a tensor, so this one is never freed.
saved = torch.zeros(100)


def with_a_thread(rank, folder):
    def in_background():
        time.sleep(0.05 * rank)  # Rank 0's thread waits for far longer than a step.
        dist.all_reduce(saved, group=group)

    group = dist.new_group()
    with ThreadPoolExecutor(1) as thread:
        return watched(with_each_step(layouts.ddp(), lambda: thread.submit(in_background)), folder)


@pytest.mark.timed
def test_a_collective_in_the_background_is_counted_and_blocks_nobody(tmp_path):
    report = run_ranks(with_a_thread, 2, tmp_path)[0]
    _, background = report.groups
    assert background.calls > 0 and (background.role, background.comm_ms, background.wait_ms) == (
        "other",
        0,
        0,
    )
    assert not layouts.blamed(report) and not report.unmeasured


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        dist.all_reduce(value := value.clone())
        return value

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient


def by_hand():
    """The model is split as in Megatron, with collectives of its own."""
    model = layouts.network()
    return layouts.plainly(model, 0, lambda batch: SumOverRanks.apply(model(batch)))


def compressed():
    model = DistributedDataParallel(layouts.network())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return layouts.plainly(model)


def renamed():
    """A later torch may rename any private method of DDP."""

    def forward(model, batch):
        return post_forward(model, model.module(*pre_forward(model, batch)[0]))

    pre_forward, post_forward = DistributedDataParallel._pre_forward, DistributedDataParallel._post_forward
    del DistributedDataParallel._pre_forward
    DistributedDataParallel.forward = forward
    return layouts.ddp()


def through_a_future():
    def step(batch):
        model(batch).mean().backward()
        futures = [dist.all_reduce(one.grad, async_op=True).get_future() for one in model.parameters()]
        torch.futures.wait_all(futures)
        optimizer.step()

    model = layouts.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return layouts.Layout(model, step, dist.get_rank())


def with_a_group_of_one():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    return with_each_step(layouts.ddp(), lambda: dist.all_reduce(torch.ones(2**20), group=alone))


def from_anyone():
    receive = dist.recv
    dist.recv = lambda tensor, _: receive(tensor)
    return layouts.pipeline()


def trained(rank, make, folder, slow=True):
    return layouts.train(make, folder, slow).report


@pytest.mark.timed
@pytest.mark.parametrize(
    ("make", "role"),
    [
        (by_hand, "tensor"),
        (compressed, "data"),
        (renamed, "data"),
        (through_a_future, "data"),
        (with_a_group_of_one, "data"),
        (from_anyone, "pipeline"),
    ],
)
def test_a_slow_rank_is_named_and_its_peer_is_seen_to_wait(make, role, tmp_path):
    report = run_ranks(trained, 2, make, tmp_path)[0]
    assert layouts.blamed(report) == [("straggler", [layouts.CULPRIT])] and not report.unmeasured
    assert not any("incomplete" in note for note in report.notes)
    assert report.ranks[0].phases_ms["wait"] > 0.8 * layouts.BLOCKS * layouts.SLOW_MS
    assert [group.role for group in report.groups] == [role]


def in_python():
    class Group(dist.ProcessGroup):
        pass

    model = DistributedDataParallel(layouts.network())
    model.process_group = Group(dist.get_rank(), 2)
    return layouts.plainly(model)


def with_unseen_buffers():
    """DDP still has the function that broadcasts them, but ScaleGuard does not find it."""
    layout = layouts.ddp()
    torch.nn.parallel.distributed.dist = SimpleNamespace(**vars(dist))
    del dist._broadcast_coalesced
    return layout


@pytest.mark.serial
def test_a_wait_that_cannot_be_timed_leaves_the_rest_and_keeps_the_job_from_being_called_healthy(tmp_path):
    def report(is_slow):
        return run_ranks(trained, 2, with_unseen_buffers, tmp_path / str(is_slow), is_slow)[0]

    assert "cannot be timed" in report(False).verdict
    assert layouts.blamed(report(True)) == [("straggler", [layouts.CULPRIT])]


def test_a_process_group_in_python_leaves_comm_unknown(tmp_path):
    report = run_ranks(trained, 2, in_python, tmp_path)[0]
    assert report.ranks[0].phases_ms["wait"] is None and "Python" in report.unmeasured["comm"]
    assert not any(0 in finding.ranks for finding in report.findings)


def with_a_frozen_layer(rank, when, folder):
    network = layouts.network()
    network[0].requires_grad_(when == "after")
    model = DistributedDataParallel(network, find_unused_parameters=True)
    network[0].requires_grad_(False)
    return watched(layouts.plainly(model), folder, steps=14)


@pytest.mark.parametrize("when", ["before", "after"])
def test_only_a_layer_that_is_frozen_after_the_wrapping_needs_ddps_search(when, tmp_path):
    report = run_ranks(with_a_frozen_layer, 2, when, tmp_path)[0]
    assert ("unused-parameter-search" in [finding.rule for finding in report.findings]) == (when == "before")


def time_one_step_in_four(step_s, calls):
    budget.CREDIT_S, budget.LOOK_UPDATES, budget.SWITCH_S = 0.0, 3, 0.0
    budget.CALL_S = 4 * budget.STEADY_SHARE * budget.BUDGET * step_s / calls


def thinned(rank, job, folder):
    time_one_step_in_four(0.075, 2)
    seen = []
    look = Delay("forward", action=lambda: seen.append(has_kernels()))
    result = train(rank, replace(job, delays=(*job.delays, look)), folder)
    assert all(seen[:8]) and (0 < sum(seen[8:]) < len(seen) / 2 or not CAN_TAKE_OUT)
    assert has_kernels() != CAN_TAKE_OUT
    return result


@pytest.mark.timed
@pytest.mark.parametrize("trainer", [*TRAINERS, "plain"])
def test_over_budget_the_kernels_are_out_on_most_steps_and_the_culprit_is_still_named(trainer, tmp_path):
    job = Job(trainer, steps=40, synced_bytes=4, delays=(Delay("callbacks", 30, ranks=(1,)),))
    result = run_job(job, tmp_path, thinned)
    report, finding = result.report, result.report.findings[0]
    assert (finding.ranks, finding.phase) == ([1], "callbacks") and not result.faults()
    assert 0.15 < report.measured_in_full < 0.6 and report.steps == 40 and not report.unmeasured
    assert report.ranks[0].phases_ms["wait"] - report.ranks[1].phases_ms["wait"] == pytest.approx(30, abs=8)


def stuck_in_own_code():
    time.sleep(600)


def hanging(rank, make, folder):
    def hang_once_untimed():
        if rank == layouts.CULPRIT and len(steps) == 12:
            stuck_in_own_code()
        steps.append(None)

    time_one_step_in_four(1000, 1)
    steps = []
    watched(with_each_step(make(), hang_once_untimed), folder, steps=20, hang_timeout=1.5)


def plain_ddp():
    return layouts.plainly(DistributedDataParallel(layouts.network()))


@pytest.mark.parametrize("make", [plain_ddp, layouts.tensor, layouts.pipeline])
def test_a_hang_in_a_step_that_is_not_timed_is_explained(make, tmp_path):
    with Ranks(hanging, 2, make, tmp_path) as ranks:
        hang = ranks.wait_for(lambda: hang_in(tmp_path))
    assert (hang["ranks"], hang["evidence"]["waiting"]) == ([layouts.CULPRIT], [0])
    assert hang["code"][0]["function"] == "stuck_in_own_code"
