"""Real processes, with real DDP and autograd, that train on simulated GPUs.

Backward runs on a thread of its own.
"""

import contextlib
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

import scaleguard
from scaleguard.measure.core import meter
from scaleguard.measure.facts import collector
from scaleguard.measure.gpu.clock import DeviceClock
from scaleguard.records import facts
from tests.support import nccl
from tests.support.device import Device
from tests.support.jobs import WARMUP_STEPS, Delay
from tests.support.ranks import Ranks

KERNELS_MS = {"forward": 20, "backward": 40, "optimizer": 4}
LAUNCHES = 8  # in each phase


@dataclass(frozen=True)
class GpuJob:
    world_size: int = 1
    steps: int = 30
    kernels_ms: Mapping[str, float] = field(default_factory=dict)  # replaces those entries of KERNELS_MS
    launch_ms: float = 0.0  # the host's time for each launch
    host: tuple[Delay, ...] = ()
    device: tuple[Delay, ...] = ()
    synchronises: tuple[str, ...] = ()  # at the end of these phases
    synchronises_first: tuple[str, ...] = ()  # at the start of these
    queue_limit: int = 40
    transfer_ms: float = 2.0
    gradient_bytes: int = 4
    nvml: bool = True
    ddp: Mapping[str, object] = field(default_factory=dict)
    unused: bool = False
    options: Mapping[str, object] = field(default_factory=dict)


def use(device, rank=0, nvml=True):
    """Have ScaleGuard take `device` for this process's GPU."""
    described = facts.Device(kind="cuda", index=0, name="Simulated GPU", uuid=str(rank))
    meter.device_clock, collector.describe_device = lambda _: DeviceClock(device, 0), lambda _: described
    if nvml:
        sys.modules["pynvml"] = device.nvml


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(context, value, training):
        context.training = training
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        context.training.work("backward")
        return gradient, None


class GpuTraining(torch.nn.Module):
    def __init__(self, job, rank, folder):
        super().__init__()
        self.job, self.rank, self.folder, self.step = job, rank, folder, 0
        self.gpu = Device(queue_limit=job.queue_limit)
        if job.world_size > 1:
            self.nccl = nccl.Nccl(self.gpu, folder, rank, job.world_size, job.transfer_ms, self.launched)
        self.weight = torch.nn.Parameter(torch.zeros(job.gradient_bytes // 4))
        if job.unused:
            self.spare = torch.nn.Parameter(torch.zeros(1))

    def forward(self, batch):
        self.work("forward")
        return _Backward.apply(self.weight[0] * batch.sum(), self)

    def work(self, phase):
        job = self.job
        host, device = (
            [one for one in delays if one.phase == phase and one.hits(self.rank, self.step, job.world_size)]
            for delays in (job.host, job.device)
        )
        if phase in job.synchronises_first:
            self.gpu.item()
        for delay in host:
            time.sleep(delay.ms / 1000)
            if delay.action:
                delay.action()
        if ms := (KERNELS_MS | job.kernels_ms).get(phase, 0) + sum(delay.ms for delay in device):
            began = time.perf_counter()
            for launch in range(1, LAUNCHES + 1):
                if (left_s := began + launch * job.launch_ms / 1000 - time.perf_counter()) > 0:
                    time.sleep(left_s)
                self.gpu.compute.launch(ms / LAUNCHES)
        if phase in job.synchronises:
            self.gpu.item()

    def launched(self):
        if torch._C._current_graph_task_id() >= 0:
            torch.autograd.Variable._execution_engine.queue_callback(self.finish_reduction)

    def finish_reduction(self):
        """What DDP's own final callback does to the device."""
        self.nccl.wait()
        if not self.job.ddp.get("gradient_as_bucket_view"):
            self.gpu.compute.launch(self.job.gradient_bytes / 10**5)

    def batches(self):
        for step in range(self.job.steps):
            self.step = step
            self.work("data")
            yield torch.rand(4, 8)

    def run(self):
        """Returns the report, and the step's time by the device's own clock."""
        job, model, gpu, ends = self.job, self, self.gpu, []
        use(gpu, self.rank, job.nvml)
        if job.world_size > 1:
            model = torch.nn.parallel.DistributedDataParallel(self, init_sync=False, **job.ddp)
            model.register_comm_hook(None, _reduce)
        optimizer = torch.optim.SGD(self.parameters(), 0.001)
        optimizer.register_step_pre_hook(lambda *_: self.work("optimizer"))
        options = {"output_dir": self.folder, "sinks": [], **job.options}
        with gpu.running(), _autograd_thread(), scaleguard.watch(model, **options) as guard:
            for batch in guard.steps(self.batches()):
                model(batch).backward()
                self.weight.grad = torch.ones_like(self.weight)  # The simulated NCCL moves no values.
                optimizer.step()
                self.work("other")
                with guard.phase("plot"):
                    self.work("callbacks")
                ends.append(gpu.compute.add())
        return guard.report, 1000 * (ends[-1].end - ends[WARMUP_STEPS].end) / (job.steps - 1 - WARMUP_STEPS)


def _reduce(_, bucket):
    dist.all_reduce(bucket.buffer(), async_op=True)
    (future := torch.futures.Future()).set_result(bucket.buffer())
    return future


@contextlib.contextmanager
def _autograd_thread():
    run_backward = torch.autograd._engine_run_backward
    with ThreadPoolExecutor(1) as thread:
        torch.autograd._engine_run_backward = lambda *a, **k: thread.submit(run_backward, *a, **k).result()
        yield


def train(rank, job, folder):
    torch.manual_seed(rank)
    training = GpuTraining(job, rank, folder)
    report, step_ms = training.run()
    gpu = training.gpu
    return Trained(report, step_ms, gpu.events_recorded / job.steps, len(gpu.events), len(gpu.threads))


@dataclass
class Trained:
    report: object
    step_ms: float
    events_a_step: float
    events_left: int
    threads: int  # that have touched an event or the allocator


def started(job, folder: Path):
    nccl.prepare(folder, job.world_size)
    return Ranks(train, job.world_size, job, folder, group=False)


def run_on_gpus(job, folder):
    with started(job, folder) as ranks:
        trained = ranks.results()[0]
        assert "Training is not affected" not in (
            said := "".join(map(ranks.output, range(job.world_size)))
        ), said
        return trained
