"""Leaks and their look-alikes, on simulated readings."""

import numpy as np
import pytest

from scaleguard.analyse.growth import steady_growth
from scaleguard.analyse.series import Series
from scaleguard.diagnose.rules.setup.memory_growth import may_be_growing
from scaleguard.records.facts import MemoryLimit
from tests.support.simulated import Job

pytestmark = pytest.mark.quick

STEPS = 400
STEP = np.arange(STEPS)[:, None]
ON_RANK_1 = np.array([0, 1])


def growth(megabytes, name="memory_bytes", left=20e9, steps=STEPS, state="finished", **fields):
    job = Job(2, steps, **{"epoch_steps": 100} | fields).set(state=state)
    readings = {
        name: 1e9 + 1e6 * megabytes[:steps],
        "memory_left_bytes": left,
        "gpu_memory_left_bytes": left / 10,
    }
    job.readings(**readings).counters(memory_limit=MemoryLimit("cgroup", 32 * 10**9, "7"))
    return next((one for one in job.report().findings if one.rule == "memory-growth"), None)


def growth_in(steps, megabytes, step_s):
    readings = np.zeros((len(steps), 1), [(name, "f8") for name in ("step", "seconds", "memory_bytes")])
    readings[:, 0] = [(step, step * step_s, 1e6 * held) for step, held in zip(steps, megabytes, strict=True)]
    return steady_growth(Series(readings), "memory_bytes")


def swings(height):
    return np.random.default_rng(0).uniform(0, height, (STEPS, 2))


@pytest.mark.parametrize(
    ("name", "grows", "limit", "steps_left"),
    [
        ("memory_bytes", "process", "cgroup", 10_000),
        ("worker_memory_bytes", "workers", "cgroup", 10_000),
        ("gpu_memory_bytes", "gpu", "device", 1000),
    ],
)
def test_a_leak_has_its_place_its_rate_and_its_time_left(name, grows, limit, steps_left):
    finding = growth(2 * STEP * ON_RANK_1 + swings(60), name)
    evidence = finding.evidence
    assert (finding.severity, finding.ranks, evidence["grows"], evidence["limit"]) == (
        "warning",
        [1],
        grows,
        limit,
    )
    assert evidence["bytes_per_step"] == pytest.approx(2e6, rel=0.1)
    assert evidence["seconds_left"] == pytest.approx(steps_left * 0.049, rel=0.1)


def test_ranks_under_one_limit_use_it_up_together():
    apart, together = (growth(2 * STEP, ranks_per_host=count).evidence["seconds_left"] for count in (1, 2))
    assert together == pytest.approx(apart / 2)


@pytest.mark.parametrize("megabytes", [2 * np.maximum(STEP - 280, 0), 100 * np.minimum(STEP, 30) + 2 * STEP])
def test_a_leak_that_begins_late_or_follows_warm_up(megabytes):
    assert growth(megabytes).evidence["bytes_per_step"] == pytest.approx(2e6, rel=0.1)


@pytest.mark.parametrize(
    "megabytes",
    [
        100 * np.minimum(STEP, 30),  # warm-up
        2 * np.minimum(STEP, 100),  # a cache that fills in the first epoch
        2 * np.minimum(STEP, 350),  # one that has only just filled
        np.cumsum(8 / 2 ** (STEP // 100), axis=0),  # one that each epoch's shard adds less to
        3 * (STEP % 100),  # outputs that are freed after each epoch
        500.0 * (STEP > 390),
        swings(800),
        0.05 * STEP,
    ],
)
def test_what_levels_off_or_is_given_back_is_no_leak(megabytes):
    assert growth(megabytes) is None


def test_a_running_job_is_warned_once_it_is_no_cache_or_time_is_short():
    def severity(steps, **options):
        return growth(2 * STEP, steps=steps, state="running", **options).severity

    assert (severity(90), severity(90, left=400e6), severity(230)) == ("info", "warning", "warning")
    # In one long epoch, a cache of the samples may still fit.
    slow = {"phases_ms": {"backward": 1000}, "epoch_steps": None}
    assert (severity(200, **slow), severity(400, **slow)) == ("info", "warning")


def test_a_short_leak_shows_through_readings_that_fall_anywhere_in_a_swing():
    """These are a real rank's readings in megabytes. It kept 5 MB a step, and swung by 60 MB in each."""
    steps = [5, 6, 7, 8, 9, 11, 12, 13, 15, 17, 19, 21, 25, 28, 32, 37, 41, 46, 53, 59]
    held = [601, 639, 612, 669, 674, 622, 658, 693, 703, 713, 723, 733, 734, 767, 787, 759, 831, 855]
    held += [842, 923]
    assert growth_in(steps, held, 1 / 6).per_step == pytest.approx([5e6], rel=0.2)


def test_one_allocation_between_two_readings_is_no_steady_growth():
    """These are the readings of a real rank without a leak."""
    steps = [5, 6, 7, 8, 9, 10, 12, 13, 15, 17, 19, 19, 22, 25, 28, 32, 36, 39, 40]
    held = [613, 613, 599, 594, 602, 614, 596, 614, 601, 615, 633, 652, 611, 605, 643, 644, 644, 653, 653]
    assert growth_in(steps, held, 0.134) is None


def test_what_is_freed_once_training_is_over_does_not_erase_a_leak():
    assert growth(2 * STEP * (STEP < STEPS - 2)).evidence["bytes_per_step"] == pytest.approx(2e6, rel=0.1)


def test_a_leak_of_one_batch_a_step_is_called_that():
    def message(batch_bytes):
        job = Job(2, STEPS).readings(memory_bytes=1e9 + 1e6 * STEP)
        return (
            job.facts(batching={"element_bytes": batch_bytes / job.input_size[0, 0]})
            .report()
            .findings[0]
            .message
        )

    assert "size of one batch" in message(1e6) and "batch" not in message(3e5)


def test_descriptors_that_leak_with_process_groups_and_a_pool_that_only_fills():
    epochs = STEP // 10
    job = Job(2, STEPS, epoch_steps=10).readings(
        descriptors=20 + 5 * epochs, descriptors_left=1004 - 5 * epochs
    )
    [finding] = job.readings(process_groups=1 + epochs, threads=np.minimum(STEP, 64)).report().findings
    assert finding.message.startswith("Each rank leaks 5 file descriptors an epoch. Process groups are made")
    assert "Too many open files" in finding.message and finding.severity == "warning"
    assert finding.evidence["steps_left"] == pytest.approx(809 / 0.5, rel=0.05)


@pytest.mark.parametrize(
    ("readings", "is_growing"),
    [
        ({"memory_bytes": 1e9 + 1e6 * np.arange(20)[:, None]}, True),
        ({"descriptors": np.arange(20)[:, None]}, True),
        ({"memory_bytes": 1e9 + 1e5 * np.arange(20)[:, None], "descriptors": 30}, False),
    ],
)
def test_the_start_of_a_leak_asks_for_more_readings(readings, is_growing):
    assert may_be_growing(Job(2, 20).readings(**readings).run().series) == is_growing
