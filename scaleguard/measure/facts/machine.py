"""A rank's share of its host, from the kernel's files. `root` stands in for / in tests."""

import os
import platform
from collections.abc import Iterator
from pathlib import Path

from ...kernel import kernel_id
from ...records import wording
from ...records.facts import Interface, Machine

ROOT = Path("/")
# Paravirtual cards have a device and a speed, but the speed is made up.
VIRTUAL_DRIVERS = {"virtio_net", "vmxnet3", "hv_netvsc", "vif", "xen-netfront"}
# Interfaces past this many are the ends of containers' links.
MAX_INTERFACES = 32


def read(path: Path) -> str:
    """A kernel file's text, or nothing where it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read(65_536)).strip()
    except OSError:
        return ""


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def cores_of(thread: int) -> str:
    """The affinity mask of a thread or process, as in "0-3,8"."""
    try:
        return ",".join(wording.spans(os.sched_getaffinity(thread)))
    except (AttributeError, OSError):
        return ""


def interfaces(root: Path = ROOT) -> tuple[Interface, ...]:
    """The network interfaces that are up, physical ones first."""
    found = []
    for folder in entries(root / "sys/class/net"):
        if read(folder / "operstate") != "up":
            continue
        driver = (folder / "device/driver").resolve().name
        physical = (folder / "device").exists() and driver not in VIRTUAL_DRIVERS
        speed = read(folder / "speed")
        rated = int(speed) * 1e6 if physical and speed.isdecimal() and int(speed) else None
        found.append(
            Interface(name=wording.printable(folder.name), physical=physical, rated_bits_per_s=rated)
        )
    return tuple(sorted(found, key=lambda interface: not interface.physical)[:MAX_INTERFACES])


def rdma_ports(root: Path = ROOT) -> list[Path]:
    devices = entries(root / "sys/class/infiniband")
    return [
        port for device in devices for port in entries(device / "ports") if "ACTIVE" in read(port / "state")
    ]


def cgroups(controller: str, root: Path = ROOT) -> Iterator[Path]:
    """The folders that may hold a limit of `controller` on this process, in either version of cgroups."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for mount in {controllers, controller if controllers else ""}:
            # In a container the path may be the host's, while the mount's top is the container's own cgroup.
            for level in (Path(path), *Path(path).parents):
                yield root / "sys/fs/cgroup" / mount / level.relative_to("/")


def cpu_quota(root: Path = ROOT) -> tuple[float, Path] | None:
    """The tightest cgroup quota above this process, in cores, and that cgroup's folder."""
    quotas = []
    for folder in cgroups("cpu", root):
        values = read(folder / "cpu.max").split() or [
            read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if len(values) == 2 and all(value.isdecimal() and int(value) for value in values):
            quotas.append((int(values[0]) / int(values[1]), folder))
    return min(quotas, default=None)


def describe_machine(thread: int, threads: int, root: Path = ROOT) -> Machine:
    """`thread` is the training thread's native id, and `threads` the size of its compute pool."""
    quota = cpu_quota(root)
    models = [line for line in read(root / "proc/cpuinfo").splitlines() if line.startswith("model name")]
    return Machine(
        kernel_id=kernel_id(root),
        cpu_model=wording.printable(models[0].partition(":")[2].strip()) if models else platform.machine(),
        host_cores=os.cpu_count() or 0,
        cores=cores_of(thread),
        quota_cores=quota[0] if quota else None,
        cgroup=str(quota[1].stat().st_ino) if quota else "",
        threads=threads,
        container=_container(root),
        shm_bytes=_size_of(root / "dev/shm"),
        interfaces=interfaces(root),
        rdma_devices=tuple(dict.fromkeys(port.parent.parent.name for port in rdma_ports(root))),
    )


def verbs_loaded(root: Path = ROOT) -> bool | None:
    """Whether this process has loaded the RDMA user library, or None where that cannot be read."""
    try:
        with open(root / "proc/self/maps", "rb") as maps:
            return any(b"libibverbs" in line for line in maps)
    except OSError:
        return None


def _container(root: Path) -> str | None:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "kubernetes"
    markers = {".dockerenv": "docker", "run/.containerenv": "podman", ".singularity.d": "apptainer"}
    return next((name for marker, name in markers.items() if (root / marker).exists()), None)


def _size_of(mount: Path) -> int | None:
    try:
        stats = os.statvfs(mount)
    except (AttributeError, OSError):
        return None
    return stats.f_blocks * stats.f_frsize
