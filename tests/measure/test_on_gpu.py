"""These need real GPUs, and skip without."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.ranks import run_ranks


def needs(gpus):
    return pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPU(s)")


def train(rank, output_dir, world_size, late_ms=0):
    from ignite.engine import Engine

    from scaleguard.integrations.ignite import ScaleGuardHandler

    torch.cuda.set_device(rank)
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8))).cuda()
    if world_size > 1:
        dist.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    optimizer, inputs = torch.optim.SGD(model.parameters(), 0.0), torch.randn(8192, 2048, device="cuda")

    def step(engine, batch):
        model(inputs).mean().backward()
        optimizer.step()

    def batches():
        for _ in range(40):
            time.sleep(late_ms / 1000 * (rank == 1))
            yield torch.randn(8)

    engine = Engine(step)
    guard = ScaleGuardHandler(output_dir=output_dir, sinks=[]).attach(engine)
    step(None, None)
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(10):
        model(inputs)
    torch.cuda.synchronize()
    forward_ms = (time.perf_counter() - began) * 100
    if world_size == 1:
        torch.cuda.set_sync_debug_mode("error")
    engine.run(batches(), epoch_length=40)
    return guard.report, forward_ms


@needs(1)
def test_forward_is_the_kernels_time_and_nothing_synchronises(tmp_path):
    [(report, forward_ms)] = run_ranks(train, 1, tmp_path, 1)
    assert report.steps == 40
    assert report.ranks[0].phases_ms["forward"] == pytest.approx(forward_ms, rel=0.2)


@needs(2)
def test_a_late_rank_is_blamed_over_nccl(tmp_path):
    report, _ = run_ranks(train, 2, tmp_path, 2, 500, group=False)[0]
    assert (report.findings[0].rule, report.findings[0].ranks, report.findings[0].phase) == (
        "straggler",
        [1],
        "data",
    )
