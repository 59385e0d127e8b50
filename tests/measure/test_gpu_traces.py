"""Replays timelines from real GPUs through the real clock, analysis and rules. They are not in this
project."""

import csv
import os
from pathlib import Path

import pytest

from scaleguard.diagnose.report import make_report
from scaleguard.live.collected import CollectedRun
from scaleguard.measure.core.rows import RowBuilder
from scaleguard.measure.gpu.clock import DeviceClock
from scaleguard.measure.samplers import Sampled
from scaleguard.measure.samplers.gpu import Gpu
from scaleguard.measure.step.collector_pauses import CollectorPauses
from scaleguard.records import facts
from scaleguard.records.meta import RunMeta
from scaleguard.records.packet import Packet
from scaleguard.records.phases import OTHER, PHASES
from scaleguard.records.steps import CORE_COLUMNS
from tests.support.device import NVML_PERIOD_S, Device
from tests.support.tapes import new_recorder

FOLDER = Path(os.environ.get("GPU_TRACES", Path(__file__).parents[3] / "shared/data/gpu-traces"))
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="set GPU_TRACES to the folder of the timelines")
# The traces are only a few steps long, so they are played several times over.
REPEATS, COMPUTE_STREAM = 9, "7"


def moments(name):
    """What the host does, in order, each with its time in seconds."""
    with (FOLDER / name).open() as file:
        rows = list(csv.DictReader(file))
    period = max(float(row["host_start_us"]) + float(row["host_us"]) for row in rows) / 1e6
    for shift in (period * repeat for repeat in range(REPEATS)):
        for row in rows:
            start, what = shift + float(row["host_start_us"]) / 1e6, row["what"]
            if row["stream"]:
                began = shift + float(row["device_start_us"]) / 1e6
                yield start, "launch", (row["stream"], began, float(row["device_us"]) / 1000)
            elif what == "step":
                yield start, "step", None
            elif what in PHASES:
                yield start, "enter", PHASES.index(what)
                yield start + float(row["host_us"]) / 1e6, "enter", OTHER


def replay(name, with_nvml, with_nccl=True):
    clock = [0.0]
    device, described = Device(lambda: clock[0], queue_limit=10**9), facts.Device(kind="cuda")
    recorder = new_recorder(device=DeviceClock(device, 0), now=lambda: clock[0])
    sampler, readings, due = Gpu(Sampled(0, described), device.nvml, device.now), {}, NVML_PERIOD_S
    for clock[0], what, value in sorted(moments(name), key=lambda moment: moment[0]):
        if what == "launch":
            stream = device.compute if value[0] == COMPUTE_STREAM else device.side
            seen = with_nccl or stream is device.compute
            stream.add(value[2] / 1000, lambda _, began=value[1]: began, is_kernel=seen)
        elif what == "step":
            recorder.batch_begins(1, 1)
        else:
            recorder.enter(value)
        if with_nvml and clock[0] >= due:
            readings, due = sampler.read(), clock[0] + NVML_PERIOD_S
    clock[0] = max(clock[0], device.compute.last.end)
    recorder.stop(keep_open_step=True)
    rows = RowBuilder(recorder, CollectorPauses())
    run = CollectedRun(RunMeta(world_size=1, warmup_steps=0, columns=CORE_COLUMNS + rows.columns))
    steps, calls, _ = rows.take()
    rank = facts.RankFacts(device=described, clock="cuda", backend="nccl" if with_nccl else None)
    run.add(
        0, Packet(first_step=0, columns=rows.columns, steps=steps, calls=calls, facts=rank, readings=readings)
    )
    run.blocks(())
    return make_report(run.run(final=True))


def test_the_a100_job_is_host_bound_with_its_device_18_percent_busy():
    report = replay("a100-two-ranks.csv", with_nvml=True, with_nccl=False)
    assert [(finding.rule, finding.severity) for finding in report.findings] == [("host-bound", "critical")]
    assert (report.device_busy, report.findings[0].cost) == pytest.approx((0.18, 0.82), abs=0.05)


def test_its_all_reduces_beside_the_idle_compute_stream_make_those_figures_bounds():
    """They take 7.5% of the trace, and NVML counts them as work."""
    report = replay("a100-two-ranks.csv", with_nvml=True)
    [finding] = report.findings
    assert (finding.rule, finding.cost_bound) == (
        "host-bound",
        "at least",
    ) and "busy at most" in finding.message
    assert (report.device_busy, finding.cost) == pytest.approx((0.18 + 0.075, 0.82 - 0.075), abs=0.03)


def test_without_nvml_it_is_host_bound_by_an_unknown_amount():
    report = replay("a100-two-ranks.csv", with_nvml=False)
    assert [(finding.rule, finding.cost_bound) for finding in report.findings] == [("host-bound", "at most")]
    assert report.device_busy is None and report.healthy is False


@pytest.mark.parametrize("with_nvml", [True, False])
def test_the_v100_job_is_healthy_at_98_percent(with_nvml):
    report = replay("v100-one-rank.csv", with_nvml)
    assert report.healthy and not report.findings and report.device_busy == pytest.approx(0.98, abs=0.05)
