"""The real FSDP2 on simulated GPUs, where its collectives run on side streams and no host blocks.

Four hosts that run FSDP2's Python need most of two cores to stay ahead of their devices.
"""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn

import scaleguard
from tests.support import nccl
from tests.support.device import Device
from tests.support.gpu_jobs import use
from tests.support.layouts import blamed
from tests.support.ranks import run_ranks

pytestmark = [
    pytest.mark.serial,
    pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has no FSDP2 on a CPU"),
]

LAYERS, LAYER_MS, TRANSFER_MS, LATE_MS, STEPS = 3, 30, 2, 90, 12


@dataclass(frozen=True)
class Job:
    mesh: tuple[int, ...]
    slow: tuple[int, ...] = ()  # These ranks are late in the very last kernel of backward.
    returns_loss: bool = False
    transfer_ms: float = TRANSFER_MS


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, value, gpu, backward_ms):
        context.launch = lambda: gpu.compute.launch(backward_ms)
        gpu.compute.launch(LAYER_MS / 3)
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        context.launch()
        return gradient, None, None


class Layer(nn.Linear):
    def __init__(self, gpu, late_ms):
        super().__init__(8, 8)
        self.kernel = lambda value: Kernel.apply(value, gpu, 2 * LAYER_MS / 3 + late_ms)

    def forward(self, value):
        return self.kernel(super().forward(value))


class Model(nn.Sequential):
    returns_loss = False

    def forward(self, value):
        output = super().forward(value)
        return output.sum() if self.returns_loss else output


def train(rank, job, folder):
    from torch.distributed.fsdp import fully_shard

    use(gpu := Device(), rank, nvml=False)
    _library = nccl.Nccl(gpu, folder, rank, torch.Size(job.mesh).numel(), job.transfer_ms)
    vars(torch.cpu).update(
        Stream=gpu.new_stream, Event=gpu.Event, stream=gpu.stream, current_stream=gpu.current_stream
    )
    model = Model(*(Layer(gpu, LATE_MS * (rank in job.slow and not at)) for at in range(LAYERS)))
    model.returns_loss = job.returns_loss
    names = ("replicate", "shard")[-len(job.mesh) :]
    mesh = dist.device_mesh.init_device_mesh("cpu", job.mesh, mesh_dim_names=names)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer, ends = torch.optim.SGD(model.parameters(), 0.0, foreach=False), []
    with gpu.running(), scaleguard.watch(model, output_dir=folder, sinks=[]) as guard:
        for batch in guard.steps(torch.rand(STEPS, 4, 8) + rank):
            loss = model(batch)
            (loss if job.returns_loss else loss.sum()).backward()
            optimizer.step()
            ends.append(gpu.compute.add())
            gpu.wait_on_host(ends[-2:][0])  # The host stays a step ahead.
    return guard.report, gpu.events_recorded / STEPS


def run(job, folder):
    nccl.prepare(folder, world_size := torch.Size(job.mesh).numel())
    return run_ranks(train, world_size, job, folder, group=False)[0]


@pytest.mark.parametrize(
    "job",
    [Job((2,), (1,)), Job((2,), (1,), returns_loss=True), Job((2, 2), (2, 3)), Job((2, 2), (1,))],
    ids=["fsdp2", "the model returns its loss", "a slow replica", "one rank of a replica"],
)
def test_a_rank_that_is_late_for_the_last_reduction_is_named_and_waited_for(job, tmp_path):
    report, _ = run(job, tmp_path)
    assert blamed(report) == [("straggler", list(job.slow))]
    assert report.findings[0].cost == pytest.approx(LATE_MS / report.step_ms, abs=0.03)
    for rank in report.ranks:
        assert rank.phases_ms["wait"] == pytest.approx(0 if rank.rank in job.slow else LATE_MS, abs=5)


def test_a_healthy_hsdp_job_has_only_the_transfers_that_computing_does_not_hide(tmp_path):
    report, events = run(Job((2, 2)), tmp_path)
    assert not blamed(report) and [group.role for group in report.groups] == ["data"] * 4
    calls = sum(group.calls for group in report.groups if 0 in group.ranks)
    # Six events mark the phases. These first steps all look at the weights, with two copies and one mark.
    assert calls == 4 * LAYERS and events <= 2 * calls + 6 + 3
    for rank in report.ranks:
        assert 2 * TRANSFER_MS <= rank.phases_ms["comm"] + 0.1 < calls * TRANSFER_MS
        assert rank.phases_ms["forward"] + rank.phases_ms["backward"] == pytest.approx(
            LAYERS * LAYER_MS, abs=5
        )


def test_slow_links_are_communication_and_no_ranks_fault(tmp_path):
    report, _ = run(Job((2, 2), transfer_ms=25), tmp_path)
    assert not blamed(report) and report.findings[0].rule == "communication-bound"
