"""A run whose collectives were timed on one step in ten gets the verdict that it would get in full."""

import numpy as np
import pytest

from scaleguard.diagnose.stored import read_report
from scaleguard.measure.core.budget import GOLDEN_RATIO
from scaleguard.records.steps import Flag
from tests.support.simulated import Job

pytestmark = pytest.mark.quick

STEPS = 2000


def thinned(job, accumulate=1):
    updates = np.arange(STEPS) // accumulate
    estimated = (updates > 16) & (updates * GOLDEN_RATIO % 1 >= 0.1)
    job.flags[estimated] = job.flags[estimated] & ~np.uint32(Flag.REDUCED) | Flag.ESTIMATED
    return job


def uneven(job):
    return job.add("backward", job.random.exponential(15, job.samples.shape))


FAULTS = {
    "none": lambda job: job,
    "straggler": lambda job: job.add("backward", 25, [2]),
    "a straggler from the middle on": lambda job: job.add("forward", 40, [1], slice(STEPS // 2, None)),
    "slow loader": lambda job: job.add("data", 30, [3]),
    "uneven load": uneven,
    "rare checkpoints": lambda job: job.add("checkpoint", 4000, [0], slice(240, None, 251)),
    "a rank that stalls now and then": lambda job: job.add("backward", 400, [1], slice(7, None, 20)),
    "a barrier after rare checkpoints": lambda job: job.add(
        "checkpoint", 4000, [0], slice(243, None, 252)
    ).collective("barrier", 0.1, "checkpoint", slice(243, None, 252)),
    "slow links": lambda job: job.collective("all_reduce in log (train.py)", 20, "callbacks"),
}


def verdicts(report):
    return [(f.rule, f.ranks) for f, _ in report.problems if f.severity != "info"]


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_verdict_the_price_and_the_figures_hold(fault, accumulate):
    def job():
        return FAULTS[fault](Job(4, STEPS, noise=0.05, accumulate=accumulate))

    full, report = job().report(), thinned(job(), accumulate).report()
    assert verdicts(report) == verdicts(full) and report.healthy == full.healthy
    assert bool(verdicts(full)) == (fault != "none")
    if verdicts(full):
        assert report.findings[0].cost == pytest.approx(full.findings[0].cost, abs=0.04)
    assert report.step_ms == pytest.approx(full.step_ms, rel=1e-3)
    assert report.gradient_bytes == full.gradient_bytes
    assert 0.1 < report.measured_in_full < 0.15 and any("estimated" in note for note in report.notes)
    # Within a phase in which all ranks block, a step that is not timed cannot show whose the excess is.
    for rank, truth in zip(report.ranks, full.ranks, strict=True) if "stalls" not in fault else ():
        assert rank.phases_ms == pytest.approx(truth.phases_ms, abs=0.08 * full.step_ms)


def test_slow_steps_that_were_never_timed_keep_the_job_from_being_called_healthy():
    job = thinned(Job(4, STEPS))
    report = job.add("backward", 400, [1], np.flatnonzero(job.flags[:, 0] & Flag.ESTIMATED)[::20]).report()
    assert report.healthy is None and not verdicts(report) and "not timed" in report.verdict


def test_a_step_that_only_some_ranks_timed_is_estimated_on_all():
    job = Job(4, STEPS).add("backward", 25, [2])
    job.flags[100::2, 3] |= Flag.ESTIMATED
    report = job.report()
    assert verdicts(report) == [("straggler", [2])] and not report.unmeasured
    assert report.measured_in_full == pytest.approx(0.52, abs=0.01)


def test_the_folder_gives_the_same_report(tmp_path):
    job = thinned(Job(4, STEPS).add("backward", 25, [2]))
    stored, live = read_report(job.write(tmp_path)), job.report()
    assert (stored.findings, stored.ranks) == (live.findings, live.ranks)
