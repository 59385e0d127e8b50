"""Unchanged jobs whose loop has no loader, or whose model is split over the ranks."""

import statistics
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.support import split_jobs as jobs
from tests.support.automatic import switch_on
from tests.support.layouts import blamed
from tests.support.ranks import run_ranks
from tests.support.split_jobs import BATCH, LENGTH, Layer, language_model, measured, size_of

pytestmark = pytest.mark.skipif(torch.__version__ < "2.7", reason="these layouts need a newer torch on CPUs")

EXPERT = jobs.WIDTH * (jobs.WIDTH + 1)
# For each layout: its ranks, its mesh, the batches of an update, and the layers of the whole model.
LAYOUTS = {
    "no loader": (2, jobs.sampled, {"data": 2}, 4, 1),
    "tensor": (2, jobs.tensor, {"data": 1, "tensor": 2}, 1, 1),
    "data and tensor": (4, jobs.tensor, {"data": 2, "tensor": 2}, 2, 1),
    "1F1B": (3, jobs.pipeline, {"data": 1, "pipeline": 3}, 1, 3),
    "GPipe": (2, partial(jobs.pipeline, "ScheduleGPipe"), {"data": 1, "pipeline": 2}, 1, 2),
    "data and pipeline": (4, partial(jobs.pipeline, replicas=2), {"data": 2, "pipeline": 2}, 2, 2),
    "interleaved": (
        2,
        partial(jobs.interleaved, "ScheduleInterleaved1F1B"),
        {"data": 1, "pipeline": 2},
        1,
        4,
    ),
    "zero bubble": (
        2,
        partial(jobs.interleaved, "ScheduleInterleavedZeroBubble"),
        {"data": 1, "pipeline": 2},
        1,
        4,
    ),
    "experts": (2, jobs.experts, {"data": 2, "expert": 2}, 2, 1),
}
# These layouts compute for much of their steps, between short sleeps.
COMPUTING = "data and tensor", "interleaved", "zero bubble"


@pytest.mark.timed
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.alone] * (name in COMPUTING)) for name in LAYOUTS]
)
def test_a_healthy_job_is_counted_once_for_each_replica_and_blames_nobody(name, tmp_path):
    world_size, layout, sizes, batches, layers = LAYOUTS[name]
    report, truths, said = measured(tmp_path, world_size, layout)
    assert not blamed(report) and "unsharded-data" not in said and "straggler" not in said
    assert report.mesh.sizes == sizes and report.distinct_samples_per_s == report.samples_per_s
    assert report.tokens_per_s == pytest.approx(batches * BATCH * LENGTH / truths[0].update_s, rel=0.05)
    assert report.samples_per_s == pytest.approx(report.tokens_per_s / LENGTH, rel=1e-3)
    whole, experts = language_model(*(Layer() for _ in range(layers))), sizes.get("expert", 0)
    assert report.parameters == size_of(whole) + experts * EXPERT
    # Each weight of a matrix takes six operations a token.
    weights = jobs.WIDTH * (jobs.VOCABULARY + jobs.WIDTH * (4 * layers + bool(experts)))
    assert report.model_flops_per_s == pytest.approx(6 * weights * report.tokens_per_s, rel=0.02)
    assert {one.role for one in report.roles} == {role for role, size in sizes.items() if size > 1}
    assert (report.bubble is not None) == ("pipeline" in sizes)


@pytest.mark.timed
@pytest.mark.parametrize(
    ("name", "culprit", "rule"),
    [
        ("no loader", 0, "straggler"),
        pytest.param("data and tensor", 3, "straggler", marks=pytest.mark.alone),
        ("1F1B", 1, "unbalanced-stages"),
        ("data and pipeline", 2, "straggler"),
        ("zero bubble", 1, "unbalanced-stages"),
        ("experts", 1, "straggler"),
    ],
)
def test_one_slow_rank_is_named_with_its_function(name, culprit, rule, tmp_path):
    slow_ms = 15 if "pipeline" in LAYOUTS[name][2] else 40
    report, _, _ = measured(tmp_path, *LAYOUTS[name][:2], {culprit: {"slow_ms": slow_ms}})
    assert blamed(report) == [(rule, [culprit])]
    [finding] = (one for one in report.findings if one.rule == rule and one.ranks == [culprit] and one.code)
    assert (finding.phase, finding.code[0].function) == ("forward", "look_something_up")


@pytest.mark.parametrize(("name", "culprit"), [("no loader", 1), ("tensor", 0), ("1F1B", 1)])
def test_a_rank_that_hangs_is_named_with_its_function(name, culprit, tmp_path):
    faults = {culprit: {"hangs_in_call": 14}}
    with jobs.started(tmp_path, *LAYOUTS[name][:2], faults, hang_timeout=2) as ranks:
        [text, *_] = ranks.wait_for(
            lambda: [one.text for one in ranks.said(0) if "[hang]" in one.text and "at step" in one.text], 60
        )
    assert f"Rank {culprit} (" in text.partition("is stuck in its own code, in wait_for_ever")[0][-60:]


@pytest.mark.timed
def test_a_stage_with_more_work_is_no_straggler_among_its_peers(tmp_path):
    report, _, _ = measured(tmp_path, 4, partial(jobs.pipeline, replicas=2, last_ms=24))
    assert blamed(report) == [("unbalanced-stages", [2, 3])]
    assert report.mesh.stages == [[0, 1], [2, 3]] and report.mesh.replicas == [[0, 2], [1, 3]]


@pytest.mark.timed
def test_the_bubble_and_the_gain_from_more_microbatches_are_a_stopwatchs(tmp_path):
    few, more = (partial(jobs.pipeline, "ScheduleGPipe", microbatches=count) for count in (1, 2))
    (report, truths, _), (_, after, _) = (
        measured(tmp_path / "few", 3, few),
        measured(tmp_path / "more", 3, more),
    )
    assert report.bubble == pytest.approx(statistics.mean(truth.idle for truth in truths), abs=0.05)
    [finding] = (one for one in report.findings if one.rule == "pipeline-bubble")
    assert (finding.ranks, finding.evidence["microbatches"]) == ([], 1) and "2 microbatches" in finding.fix
    assert finding.cost == pytest.approx(1 - after[0].update_s / truths[0].update_s, abs=0.1)


@pytest.mark.timed
def test_uneven_routing_is_told_from_a_slow_machine(tmp_path):
    report, _, _ = measured(tmp_path, 2, partial(jobs.experts, (44, 4)))
    assert blamed(report) == [("expert-imbalance", [0])]
    assert report.findings[0].evidence["load"] == pytest.approx(44 / 24, abs=0.02)


@pytest.mark.parametrize(
    ("world_size", "layout", "groups", "advice"),
    [(2, jobs.sampled, [[0, 1]], "seed + rank"), (4, jobs.tensor, [[0, 2], [1, 3]], "among the 2 replicas")],
)
def test_replicas_with_the_same_data_are_still_found(world_size, layout, groups, advice, tmp_path):
    report, _, _ = measured(tmp_path, world_size, partial(layout, same_data=True))
    [finding] = (one for one in report.findings if one.rule == "unsharded-data")
    assert (finding.evidence["groups"], finding.cost) == (groups, 0.5) and advice in finding.fix


def broadcast_in_a_subclass(rank, folder):
    class Group(dist.ProcessGroup):
        pass

    switch_on(folder)
    group, value = Group(rank, 2), torch.tensor([rank + 1.0])
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    group.broadcast([value], dist.BroadcastOptions()).wait()
    return value.item()


def test_a_group_of_a_python_subclass_keeps_the_methods_that_it_inherits(tmp_path):
    assert run_ranks(broadcast_in_a_subclass, 2, tmp_path) == [1, 1]


def saver(in_background, slow_ranks):
    from torch.distributed.checkpoint import FileSystemWriter, async_save, save

    class Writer(FileSystemWriter):
        def write_data(self, *args):
            time.sleep(0.4 * (dist.get_rank() in slow_ranks))
            return super().write_data(*args)

    group, pending = dist.new_group(), []

    def write(model):
        options = {"storage_writer": Writer("checkpoint", thread_count=2), "process_group": group}
        if in_background:
            pending.append(async_save(model.state_dict(), **options))
            if len(pending) == 2:  # The last save is waited for at once.
                pending[-1].result()
        else:
            save(model.state_dict(), **options)

    return write


@pytest.mark.timed
@pytest.mark.parametrize(("in_background", "slow_ranks"), [(False, [0, 1]), (False, [1]), (True, [0, 1])])
def test_all_the_time_that_a_distributed_save_stops_training_is_booked(in_background, slow_ranks, tmp_path):
    report, truths, _ = measured(tmp_path, 2, jobs.tensor, None, partial(saver, in_background, slow_ranks))
    for rank, truth in zip(report.ranks, truths, strict=True):
        assert rank.phases_ms["checkpoint"] / report.step_ms == pytest.approx(truth.saving, abs=0.03)
    [finding, *_] = (one for one in report.findings if one.phase == "checkpoint")
    assert (finding.rule, finding.ranks) == ("slow-callback", slow_ranks * (len(slow_ranks) == 1))
    texts = [*report.notes, *(one.message for one in report.findings)]
    assert any("written in the background" in text for text in texts) == in_background
