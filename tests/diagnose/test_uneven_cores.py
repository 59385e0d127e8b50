"""CPU ranks of one machine differ for a while with nothing wrong. Real stragglers must still be warned of."""

import pytest

from tests.support.simulated import Job


def severity(job):
    [finding] = [finding for finding in job.report().findings if finding.rule == "straggler"]
    assert finding.ranks == [1]
    return finding.severity


@pytest.mark.parametrize(
    ("steps", "ranks_per_host", "factor", "expected"),
    [(60, 2, 1.3, "info"), (600, 2, 1.3, "warning"), (60, 1, 1.3, "warning"), (60, 2, 2.0, "critical")],
)
def test_slower_in_forward_and_backward_alike(steps, ranks_per_host, factor, expected):
    job = Job(2, steps, ranks_per_host=ranks_per_host)
    job.add("forward", 15 * (factor - 1), ranks=[1]).add("backward", 30 * (factor - 1), ranks=[1])
    assert severity(job) == expected


@pytest.mark.parametrize(
    ("cpu_s", "expected"), [(9.8, "info"), (7.0, "warning")], ids=["computing", "blocked"]
)
def test_slower_in_one_phase_on_most_steps(cpu_s, expected):
    job = Job(2, ranks_per_host=2).add("forward", 20, ranks=[1], steps=[s for s in range(60) if s % 6])
    assert severity(job.counters(seconds=10.0, cpu_s=cpu_s)) == expected


@pytest.mark.parametrize(
    ("world_size", "ranks_per_host", "expected"), [(4, 4, "info"), (2, 2, "warning"), (4, 1, "warning")]
)
def test_more_ranks_on_one_host_take_longer_to_wake_each_other(world_size, ranks_per_host, expected):
    job = Job(world_size, ranks_per_host=ranks_per_host, comm_ms=9, gradient_bytes=2000)
    assert [(f.rule, f.severity) for f in job.report().findings] == [("communication-bound", expected)]


def test_a_rank_that_is_a_little_slower_on_some_steps_is_not_named():
    job = Job(2, ranks_per_host=2).add("forward", 7, ranks=[1], steps=[s for s in range(60) if s % 5 < 3])
    assert not [f for f in job.counters(cpu_s=9.8).report().findings if f.ranks]
    assert severity(job.counters(cpu_s=7.0)) == "info"


@pytest.mark.parametrize(
    ("late_ms", "cpu_s", "expected"), [(10, 9.3, "info"), (10, 7.5, "warning"), (20, 9.3, "warning")]
)
def test_cores_that_are_slower_in_turn(late_ms, cpu_s, expected):
    job = Job(2, ranks_per_host=2).counters(cpu_s=cpu_s)
    for rank in range(2):
        job.add("backward", late_ms, ranks=[rank], steps=slice(rank, None, 2))
    assert [(f.rule, f.severity) for f in job.report().findings] == [("uneven-load", expected)]
