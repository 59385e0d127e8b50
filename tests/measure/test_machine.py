"""The kernel's and NVML's facts, on files and replies shaped as their documentation gives them."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from scaleguard.analyse.series import with_readings
from scaleguard.measure.facts.environment import launcher_variables, tuning_variables
from scaleguard.measure.facts.machine import describe_machine, verbs_loaded
from scaleguard.measure.gpu.allocator import AllocatorReading
from scaleguard.measure.samplers import Sampled
from scaleguard.measure.samplers.gpu import Gpu
from scaleguard.measure.samplers.sampling import Sampling, all_samplers
from scaleguard.records.facts import Counters, Device

pytestmark = pytest.mark.untimed


def sampling(kinds, rank):
    def fail(what, error):
        raise error

    return Sampling(kinds, rank, 0.0, fail)


def counters_of(sampling):
    sampling.read(1.0, everything=True)
    return with_readings(Counters(), sampling.latest(1.0, 1))


def allocator_reading(retries):
    return AllocatorReading(retries, allocated_bytes=100 * retries, peak_bytes=950, reserved_bytes=1000)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/pod/job", {"pod/cpu.max": "150000 100000", "pod/job/cpu.max": "max 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/../elsewhere", {"cpu.max": "200000 100000"}, 2),
        (
            "3:cpu,cpuacct:/docker/1f",
            {"cpu,cpuacct/cpu.cfs_quota_us": 50000, "cpu,cpuacct/cpu.cfs_period_us": 100000},
            0.5,
        ),
        ("3:cpu:/\n2:cpuset:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None),
    ],
)
def test_cgroup_quotas(membership, files, cores, tmp_path):
    write(tmp_path, {"proc/self/cgroup": membership})
    write(tmp_path / "sys/fs/cgroup", files)
    assert describe_machine(0, 1, tmp_path).quota_cores == cores


def test_only_a_physical_card_has_a_rating_and_only_an_active_port_counts(tmp_path):
    for name in ("eth0", "eth1", "veth"):
        write(tmp_path / "sys/class/net" / name, {"operstate": "up", "speed": 10000})
    for name, driver in (("eth0", "ixgbe"), ("eth1", "virtio_net")):
        (tmp_path / f"sys/class/net/{name}/device").mkdir()
        (tmp_path / f"sys/class/net/{name}/device/driver").symlink_to(tmp_path / driver)
    write(
        tmp_path / "sys/class/infiniband",
        {"mlx5_0/ports/1/state": "4: ACTIVE", "mlx5_1/ports/1/state": "1: DOWN"},
    )
    machine = describe_machine(0, 1, tmp_path)
    assert {i.name: i.rated_bits_per_s for i in machine.interfaces} == {
        "eth0": 1e10,
        "eth1": None,
        "veth": None,
    }
    assert machine.rdma_devices == ("mlx5_0",)


def test_counters_start_from_their_first_reading(tmp_path):
    def counts(n):
        return {
            "proc/self/cgroup": "0::/",
            "sys/fs/cgroup/cpu.max": "100000 100000",
            "sys/fs/cgroup/cpu.stat": f"nr_throttled 4\nthrottled_usec {n * 500_000}",
            "proc/self/task/7/schedstat": f"1 {n * 250_000_000} 3",
            "proc/self/net/dev": f"Inter-|\n face |\n  eth0: 1 2 0 0 0 0 0 0 {n * 1000} 9 0 0 0 0 0 0",
            "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE",
            "sys/class/infiniband/mlx5_0/ports/1/counters/port_xmit_data": n * 10,
            "proc/self/maps": "7f-8f r-xp 0 0 0 /usr/lib/libc.so.6",
        }

    write(tmp_path, counts(1))
    reader = sampling(all_samplers(), Sampled(7, root=tmp_path))
    write(tmp_path, counts(3))
    got = counters_of(reader)
    assert (got.throttled_s, got.run_queue_s, got.sent_bytes) == (1.0, 0.5, {"eth0": 2000})
    assert (got.rdma_sent_bytes, verbs_loaded(tmp_path)) == (80, False)


@pytest.mark.parametrize(
    "call", ["nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"]
)
def test_nvml_readings(call):
    def missing(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    reasons = iter([0, pynvml.nvmlClocksEventReasonSwThermalSlowdown, pynvml.nvmlClocksEventReasonGpuIdle])
    replies = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-1f": "handle"}.__getitem__,
        "nvmlDeviceGetMaxClockInfo": lambda *_: 2000,
        "nvmlDeviceGetMemoryInfo": lambda _: pynvml.c_nvmlMemory_t(free=300),
        "nvmlDeviceGetClockInfo": lambda *_: 1000,
        "nvmlDeviceGetUtilizationRates": lambda _: pynvml.c_nvmlUtilization_t(gpu=98),
        "nvmlDeviceGetCurrentClocksEventReasons": missing,
        "nvmlDeviceGetCurrentClocksThrottleReasons": missing,
    } | {call: lambda _: next(reasons)}
    assert all(hasattr(pynvml, name) for name in replies)
    nvml, retries = SimpleNamespace(**vars(pynvml) | replies), map(allocator_reading, [5, 6, 9])
    reader = sampling(
        [lambda rank: Gpu(rank, nvml)], Sampled(0, Device(kind="cuda", uuid="1f"), retries.__next__)
    )
    counters_of(reader)
    got, latest = counters_of(reader).gpu, reader.latest(1.0, 1)
    assert (latest["gpu_memory_bytes"], latest["gpu_memory_left_bytes"]) == (900, 350)
    assert (round(got.utilisation, 6), got.clock_share, got.throttled, got.allocator_retries) == (
        0.98,
        0.5,
        {"heat": 1},
        4,
    )


def test_without_a_driver_nvml_gives_nothing_and_raises_nothing():
    assert (
        counters_of(
            sampling([Gpu], Sampled(0, Device(kind="cuda", uuid="none"), AllocatorReading))
        ).gpu.samples
        == 0
    )


def test_no_variable_outside_the_lists_is_read():
    environ = {**os.environ, "NCCL_DEBUG": "INFO", "NCCL_TOKEN": "secret", "SLURM_JWT": "secret"}
    recorded = tuning_variables(environ) | launcher_variables(environ)
    assert recorded["NCCL_DEBUG"] == "INFO" and "secret" not in recorded.values()
