"""These need a real GPU, and skip without. `make gpu` runs them beside the self-test."""

import gc
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import scaleguard
from scaleguard.diagnose.stored import diagnose_folder
from scaleguard.storage.reader import RunFolder
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.alone, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")]


def layers(width, depth=8):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).cuda()


def train(model, inputs, output_dir, seconds=6.0, after_step=lambda: None):
    def batches():
        began = time.monotonic()
        for step in range(10**6):
            if step >= 20 and (dist.is_initialized() or time.monotonic() - began > seconds):
                return
            yield torch.rand(8)

    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with scaleguard.watch(model, output_dir=output_dir, sinks=[], ignore=["idle-devices"]) as guard:
        for _ in guard.steps(batches()):
            model(inputs).mean().backward()
            optimizer.step()
            after_step()
    return guard.report


def large_kernels(rank, output_dir):
    model, inputs = layers(2048), torch.randn(8192, 2048, device="cuda")
    for _ in range(2):  # The first pass warms the device up.
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(10):
            model(inputs)
        torch.cuda.synchronize()
    forward_ms = (time.perf_counter() - began) * 100
    torch.cuda.set_sync_debug_mode("error")
    return train(model, inputs, output_dir), forward_ms


def test_a_device_bound_job_is_healthy_and_nothing_synchronises(tmp_path):
    [(report, forward_ms)] = run_ranks(large_kernels, 1, tmp_path)
    assert report.healthy and report.device_busy > 0.9
    assert report.ranks[0].phases_ms["forward"] == pytest.approx(forward_ms, rel=0.2)
    run, _ = diagnose_folder(RunFolder(tmp_path))
    assert run.facts().device.uuid and run.counters().gpu.samples


def tiny_kernels(rank, output_dir):
    return train(layers(16, 200), torch.randn(4, 16, device="cuda"), output_dir)


def test_a_launch_bound_job_is_host_bound(tmp_path):
    [report] = run_ranks(tiny_kernels, 1, tmp_path)
    assert report.findings[0].rule == "host-bound" and report.device_busy < 0.6


def capturing_then_forking(rank, output_dir):
    def capture():
        if not graphs:
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[0]):
                optimizer.zero_grad(set_to_none=False)
                counter.add_(1)

    model, graphs, counter = layers(64), [], torch.zeros(1, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    report = train(model, torch.randn(4, 64, device="cuda"), output_dir, 0.5, capture)
    graphs[0].replay()
    if not (child := os.fork()):
        gc.collect()
        os._exit(0)
    return report.steps, counter.item(), os.waitpid(child, 0)[1]


def test_a_graph_can_be_captured_and_a_worker_forked_afterwards(tmp_path):
    [(steps, counted, status)] = run_ranks(capturing_then_forking, 1, tmp_path)
    assert steps >= 20 and (counted, status) == (1, 0)


def searching(rank, output_dir, backend):
    torch.cuda.set_device(rank * (backend is None))
    dist.init_process_group(backend)
    model = nn.parallel.DistributedDataParallel(layers(256), find_unused_parameters=True)
    return train(model, torch.randn(64, 256, device="cuda"), output_dir)


@pytest.mark.parametrize("backend", ["gloo", None])
def test_ddp_on_a_shared_card_or_on_the_backend_that_torch_chooses(backend, tmp_path):
    if backend is None and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    report = run_ranks(searching, 2, tmp_path, backend, group=False)[0]
    rules = {finding.rule for finding in report.findings}
    assert "unused-parameter-search" in rules and ("shared-device" in rules) == (backend == "gloo")
    assert diagnose_folder(RunFolder(tmp_path))[0].facts().backend == (backend or "nccl")


def looked_at(rank, output_dir, is_stale):
    model = layers(64, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    inputs = torch.randn(4, 64, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    with scaleguard.watch(model, output_dir=output_dir, sinks=[]) as guard:
        for _ in guard.steps(list(torch.rand(60, 8))):
            model(inputs).square().mean().backward()
            if is_stale:
                optimizer.zero_grad(set_to_none=False)
            optimizer.step()
            optimizer.zero_grad()
    return [finding.evidence["cause"] for finding in guard.report.findings if finding.rule == "stale-weights"]


@pytest.mark.parametrize("is_stale", [False, True])
def test_the_weights_are_read_without_a_synchronisation(is_stale, tmp_path):
    assert run_ranks(looked_at, 1, tmp_path, is_stale) == [["no-change"] * is_stale]
