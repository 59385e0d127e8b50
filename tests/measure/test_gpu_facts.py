"""What torch leaves out or undefined on a GPU."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from scaleguard.measure.facts.job import Job, find_job
from scaleguard.measure.gpu.properties import copy_bytes_per_s, uuid_of
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.untimed


def backend_left_to_torch(rank):
    dist.init_process_group()
    return find_job().backend_for("cpu")


def test_an_undefined_backend_is_the_one_that_torch_chose():
    assert run_ranks(backend_left_to_torch, 2, group=False) == ["gloo", "gloo"]


@pytest.mark.parametrize(
    ("backend", "on_gpu"),
    [("cpu:gloo,cuda:nccl", "nccl"), ("cuda:gloo", "gloo"), ("nccl", "nccl"), (None, None)],
)
def test_the_backend_is_that_of_the_models_device(backend, on_gpu):
    assert Job(backend=backend).backend_for("cuda") == on_gpu


def test_a_uuid_that_torch_lacks_comes_from_the_driver(monkeypatch):
    def get_device(pointer, index):
        pointer.contents.value = index + 1

    def get_uuid(buffer, device):
        buffer.raw = bytes(range(15)) + bytes([device.value])

    def no_driver(name):
        raise OSError(name)

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="Tesla T4"))
    monkeypatch.setattr(
        ctypes, "CDLL", lambda _: SimpleNamespace(cuDeviceGet=get_device, cuDeviceGetUuid=get_uuid)
    )
    assert uuid_of(2) == "00010203-0405-0607-0809-0a0b0c0d0e03"
    monkeypatch.setattr(ctypes, "CDLL", no_driver)
    assert uuid_of(2) == ""


def test_a_copy_runs_at_half_of_the_memorys_bandwidth():
    a100 = SimpleNamespace(memory_clock_rate=1_215_000, memory_bus_width=5120)  # It is rated at 1,555 GB/s.
    assert copy_bytes_per_s(a100) == pytest.approx(1555e9 / 2, rel=0.001)
    assert copy_bytes_per_s(SimpleNamespace()) == 0
