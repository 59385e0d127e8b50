"""The self-test's job as a model that is split over the ranks."""

import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from .job import WIDTH, WORK_MS, Job

MICROBATCHES = 2
# A stage computes for this long in a healthy step.
STAGE_MS = MICROBATCHES * (WORK_MS["forward"] + WORK_MS["backward"]) + WORK_MS["optimizer"]


class TensorParallel(torch.nn.Module):
    def __init__(self, job: Job, device: torch.device) -> None:
        super().__init__()
        self.job, inner = job, WIDTH * dist.get_world_size()
        self.up = torch.nn.Linear(WIDTH, inner, device=device)
        self.down = torch.nn.Linear(inner, WIDTH, device=device)
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        parallelize_module(self, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})

    def forward(self, batch: torch.Tensor) -> Any:
        return self.down(self.up(batch + self.job(batch))).square()


def pipeline_passes(blocked_ms: list[float], job: Job, batch: torch.Tensor) -> None:
    """GPipe with one stage on each rank. It sends and receives in batches, as torch's own schedules do.

    The time for which the host is blocked in those is appended to `blocked_ms`.
    """
    blocked_ms.append(0.0)
    rank, is_last = dist.get_rank(), dist.get_rank() == dist.get_world_size() - 1

    def exchange(operation: Any, tensor: torch.Tensor, peer: int) -> torch.Tensor:
        works, began = dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer)]), time.perf_counter()
        for work in works:
            work.wait()
        blocked_ms[-1] += 1000 * (time.perf_counter() - began)
        return tensor

    passes = []
    for _ in range(MICROBATCHES):
        given = exchange(dist.irecv, torch.empty_like(batch), rank - 1) if rank else batch.clone()
        passes.append((given.requires_grad_(), output := given + job(given)))
        if not is_last:
            exchange(dist.isend, output.detach(), rank + 1)
    for given, output in passes:
        gradient = torch.ones_like(batch)
        output.backward(gradient if is_last else exchange(dist.irecv, gradient, rank + 1))
        if rank and given.grad is not None:
            exchange(dist.isend, given.grad, rank - 1)
