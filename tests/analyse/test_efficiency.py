"""The estimated efficiency, against the step of the same simulated job on one rank."""

import pytest

from scaleguard.records.facts import Duplicates
from tests.support.simulated import Job

pytestmark = pytest.mark.quick


def uneven(job):
    """Forward follows the length of the input, which differs by step, and is longer on the last rank."""
    lengths = job.random.uniform(0.2, 1.8, job.samples.shape)
    lengths[:, -1] *= 1.5
    job.input_size *= lengths / lengths.mean()
    return job.add("forward", 40 * lengths / lengths.mean())


FAULTS = {
    "none": lambda job: job,
    "straggler": lambda job: job.add("backward", 53, ranks=slice(1, 2)),
    "most ranks": lambda job: job.add("forward", 40, ranks=slice(job.world_size // 4 or 1, None)),
    "now and then": lambda job: job.add("data", 400, ranks=slice(1, 2), steps=slice(9, None, 25)),
    "from halfway on": lambda job: job.add("forward", 90, ranks=slice(1, 2), steps=slice(100, None)),
    "by chance": lambda job: job.add("forward", job.random.uniform(0, 60, job.samples.shape)),
    "uneven input": uneven,
    "slow data everywhere": lambda job: job.add("data", 60),
    "validation and a straggler": lambda job: job.add("validation", 500, steps=slice(19, None, 20)).add(
        "forward", 50, ranks=slice(1, 2)
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("ranks", "accumulate", "comm_ms"), [(2, 1, 1), (4, 4, 30), (16, 1, 20)])
def test_the_estimate_is_what_one_rank_alone_shows(fault, ranks, accumulate, comm_ms):
    one, many = (
        FAULTS[fault](Job(size, 205, accumulate=accumulate, comm_ms=comm_ms, noise=0.05)).run()
        for size in (1, ranks)
    )
    assert many.efficiency == pytest.approx(one.step_ms / many.step_ms, abs=0.03)
    assert one.efficiency == pytest.approx(1)


def test_the_efficiency_agrees_with_the_cost_of_a_straggler():
    report = FAULTS["straggler"](Job(2, comm_ms=0.01)).report()
    assert report.efficiency == pytest.approx(1 - report.findings[0].cost, abs=0.01)


def test_ranks_that_repeat_each_other_are_not_efficient():
    run = Job(2, comm_ms=0.01).set(duplicates=Duplicates(groups=((0, 1),))).run()
    assert run.efficiency == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("cores", "efficiency"), [("0-1", 0.5), ("0-63", 1)])
def test_queueing_counts_only_where_the_ranks_themselves_crowd_the_cores(cores, efficiency):
    job = Job(4, ranks_per_host=4, comm_ms=0.01).facts(machine={"cores": cores}).add("forward", 49)
    run = job.column("cpu_ms", 49).counters(cpu_s=5.0, run_queue_s=5.0).run()
    assert run.efficiency == pytest.approx(efficiency, abs=0.02)
