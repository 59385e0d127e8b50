"""Replays a GPU's timeline through the real clock, analysis and rules, on a simulated device."""

from dataclasses import dataclass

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

# A timeline is only a few steps long, so it is played several times over.
REPEATS, COMPUTE_STREAM = 9, "7"


@dataclass(frozen=True)
class Entry:
    """A span of the host, such as a step or a phase, or a launch, which also has a place on a stream."""

    host_start_us: float
    host_us: float
    what: str
    stream: str = ""
    device_start_us: float = 0
    device_us: float = 0


def _moments(timeline):
    """What the host does, each with its time in seconds."""
    period = max(entry.host_start_us + entry.host_us for entry in timeline) / 1e6
    for shift in (period * repeat for repeat in range(REPEATS)):
        for entry in timeline:
            start = shift + entry.host_start_us / 1e6
            if entry.stream:
                began = shift + entry.device_start_us / 1e6
                yield start, "launch", (entry.stream, began, entry.device_us / 1000)
            elif entry.what == "step":
                yield start, "step", None
            elif entry.what in PHASES:
                yield start, "enter", PHASES.index(entry.what)
                yield start + entry.host_us / 1e6, "enter", OTHER


def replay(timeline, with_nvml, with_nccl=True):
    """The report on `timeline`. Without `with_nccl`, NVML sees only the kernels of the compute stream."""
    clock = [0.0]
    device, described = Device(lambda: clock[0], queue_limit=10**9), facts.Device(kind="cuda")
    recorder = new_recorder(device=DeviceClock(device, 0), now=lambda: clock[0])
    sampler, readings, due = Gpu(Sampled(0, described), device.nvml, device.now), {}, NVML_PERIOD_S
    for clock[0], what, value in sorted(_moments(timeline), key=lambda moment: moment[0]):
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
