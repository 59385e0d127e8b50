"""Timelines of hundreds of uneven kernels a step, whose busy share is known, on a clock that never jitters.

`python -m tests.benchmarks.traces` replays timelines from real GPUs in the same way.
"""

import numpy as np
import pytest

from tests.support.timelines import COMPUTE_STREAM, Entry, replay

pytestmark = pytest.mark.untimed

STEPS, STEP_US, KERNELS = 3, 200_000, 150
# Where each phase begins and ends on the host, as shares of the step.
SPANS = {"forward": (0.005, 0.45), "backward": (0.45, 0.9), "optimizer": (0.9, 0.995)}


def timeline(busy, lag_us, all_reduce=0.0):
    """The device runs each kernel `lag_us` after its launch, and computes for the share `busy` of the time.

    An all-reduce takes the share `all_reduce` of each step, on a second stream, while nothing is computed.
    """
    random, entries = np.random.default_rng(0), []
    computing = sum(end - start for start, end in SPANS.values()) - all_reduce
    for step_us in range(0, STEPS * STEP_US, STEP_US):
        entries.append(Entry(step_us, STEP_US, "step"))
        for phase, (start, end) in SPANS.items():
            at, span_us = step_us + start * STEP_US, (end - start) * STEP_US
            entries.append(Entry(at, span_us - 1, phase))
            reduce_us = all_reduce * STEP_US * (phase == "backward")
            for gap_us in random.dirichlet(np.ones(KERNELS)) * (span_us - reduce_us):
                entries.append(Entry(at, 0, "kernel", COMPUTE_STREAM, at + lag_us, gap_us * busy / computing))
                at += gap_us
            if reduce_us:
                entries.append(Entry(at, 0, "all_reduce", "20", at + lag_us, reduce_us))
    return entries


@pytest.mark.parametrize("busy", [0.2, 0.5])
def test_a_device_that_waits_for_each_launch_is_host_bound_by_its_idle_share(busy):
    report = replay(timeline(busy, lag_us=10), with_nvml=True, with_nccl=False)
    assert [(finding.rule, finding.severity) for finding in report.findings] == [("host-bound", "critical")]
    assert (report.device_busy, report.findings[0].cost) == pytest.approx((busy, 1 - busy), abs=0.02)


def test_all_reduces_beside_the_idle_compute_stream_make_those_figures_bounds():
    """NVML counts them as work."""
    report = replay(timeline(0.2, lag_us=10, all_reduce=0.08), with_nvml=True)
    [finding] = report.findings
    assert (finding.rule, finding.cost_bound) == ("host-bound", "at least")
    assert "busy at most" in finding.message
    assert (report.device_busy, finding.cost) == pytest.approx((0.28, 0.72), abs=0.02)


def test_without_nvml_it_is_host_bound_by_an_unknown_amount():
    report = replay(timeline(0.2, lag_us=10), with_nvml=False)
    assert [(finding.rule, finding.cost_bound) for finding in report.findings] == [("host-bound", "at most")]
    assert report.device_busy is None and report.healthy is False


@pytest.mark.parametrize("with_nvml", [True, False])
def test_a_device_that_lags_far_behind_its_host_is_healthy(with_nvml):
    report = replay(timeline(0.98, lag_us=150_000), with_nvml)
    assert report.healthy and not report.findings
    # NVML also sees the 150 ms before the first kernel, of 5.4 s.
    assert report.device_busy == pytest.approx(0.98 * (1 - 0.15 / 5.4 * with_nvml), abs=0.02)
