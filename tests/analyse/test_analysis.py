"""From packets to a run: the join, the split into comm and wait, warm-up, and the bounded summaries."""

import msgspec
import numpy as np
import pytest

from scaleguard.analyse.analysis import MAX_ROUNDS
from scaleguard.analyse.join import MAX_STEPS_AHEAD, Join
from scaleguard.analyse.timeline import MAX_INTERVALS
from scaleguard.records.packet import Packet
from scaleguard.records.phases import COMM, FORWARD, WAIT
from scaleguard.records.steps import STEP, Flag, Shape
from tests.support.random_jobs import faulty_job
from tests.support.simulated import Job

pytestmark = pytest.mark.quick


def rows_of(blocks):
    return np.concatenate([block.rows for block in blocks])


def test_comm_and_wait_are_split_step_by_step():
    job = Job(2, 65, comm_ms=2, noise=0)
    job.add("backward", 40, [0], slice(0, None, 2)).add("backward", 40, [1], slice(1, None, 2))
    assert job.run().phases_ms[:, [COMM, WAIT]] == pytest.approx(np.array([[2, 20], [2, 20]]), abs=0.01)


def test_late_root_is_wait_and_not_a_slow_network():
    job = (
        Job(3, comm_ms=0, noise=0).add("data", 50, [0]).collective("buffers", 0.5, "data", shape=Shape.ROOTED)
    )
    expected = np.array([[0.5, 0], [0.5, 50], [0.5, 50]])
    assert job.run().phases_ms[:, [COMM, WAIT]] == pytest.approx(expected, abs=0.01)


def test_the_earlier_of_a_send_and_its_receive_waits_for_the_other():
    run = Job(2, noise=0).add("forward", 7, [1]).collective("send", 10, "forward", shape=Shape.PAIR).run()
    assert run.phases_ms[:, [FORWARD, COMM, WAIT]].ravel() == pytest.approx([15, 11, 7, 22, 11, 0], abs=0.01)
    assert run.communication_gap is None


@pytest.mark.parametrize("seed", range(10))
def test_the_order_in_which_packets_arrive_changes_nothing(seed):
    job = faulty_job(seed, 4)[0]
    queues = [[exchange[rank][1] for exchange in job.packets(1 + 3 * rank)] for rank in range(4)]
    join, blocks, random = Join(4), [], np.random.default_rng(seed)
    for rank in random.permutation([rank for rank, queue in enumerate(queues) for _ in queue]):
        join.add(rank, queues[rank].pop(0))
        if random.random() < 0.3:
            blocks += join.blocks()
    assert rows_of([*blocks, *join.blocks()]).tobytes() == rows_of(job.blocks()).tobytes()


@pytest.mark.parametrize("seed", range(10))
def test_rounds_and_timeline_agree_with_the_exact_means(seed):
    run = faulty_job(seed)[0].run()
    assert np.average(run.timeline.step_ms, weights=run.timeline.steps[:, 0]) == pytest.approx(
        run.step_ms, rel=1e-3
    )
    assert run.rounds.step_ms == pytest.approx(run.step_ms, rel=0.15)


def steps_packet(first, count, ms=1.0):
    rows = np.zeros(count, STEP)
    rows["flags"], rows["phases"] = Flag.PRESENT, ms
    return Packet(first_step=first, steps=rows.tobytes())


def test_join_waits_for_a_late_rank_but_not_for_ever():
    join = Join(2)
    join.add(0, steps_packet(0, 10))
    assert list(join.blocks()) == []
    join.add(0, steps_packet(10, MAX_STEPS_AHEAD))
    assert [block.present.sum(axis=0).tolist() for block in join.blocks()] == [[10, 0]]
    assert len(rows_of(join.blocks(gone=[1]))) == MAX_STEPS_AHEAD


def test_lost_packet_leaves_a_gap_and_not_a_shift():
    join = Join(2)
    join.add(0, steps_packet(0, 6))
    join.add(1, steps_packet(0, 2))
    join.add(1, steps_packet(4, 2))
    (block,) = join.blocks()
    assert block.present[:, 1].tolist() == [True, True, False, False, True, True]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -3.0])
def test_bad_clock_reading_counts_as_nothing(bad):
    join = Join(1)
    join.add(0, steps_packet(0, 2, [[bad], [2.0]]))
    assert rows_of(join.blocks())["phases"][:, 0, 0].tolist() == [0, 2]


@pytest.mark.parametrize(("accumulate", "warmup"), [(1, 5), (8, 8), (64, 32)])
def test_warm_up_lasts_through_the_first_optimizer_step(accumulate, warmup):
    report = Job(steps=200, accumulate=accumulate).add("forward", 5000, steps=[warmup - 1]).report()
    assert (report.steps, report.warmup_steps) == (200, warmup)
    assert report.step_ms < 52


def test_long_run_is_summarised_in_bounded_space_and_keeps_rare_events():
    job = Job(2, 12_000).add("checkpoint", 60_000, [0], [3000, 6000, 9000])
    run, (finding,) = job.run(), job.report().findings
    assert len(run.rounds) <= 1.5 * MAX_ROUNDS and len(run.timeline) <= MAX_INTERVALS
    assert (finding.rule, finding.cost) == ("slow-callback", pytest.approx(15 / 65, abs=0.02))


def test_short_last_batch_does_not_change_the_batch_size():
    job = Job(steps=64, accumulate=4)
    job.samples[7::8], job.input_size[7::8] = 4, 4 * 784
    assert msgspec.structs.astuple(job.run().work) == (32, 32 * 784, 4, None, None)


def test_samples_are_counted_for_each_replica():
    alone = Job(4).run().samples_per_s
    assert Job(4).facts(model={"data_group": (0, 2)}).run().samples_per_s == pytest.approx(alone / 2)
