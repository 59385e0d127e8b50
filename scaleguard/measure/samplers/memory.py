"""The memory that the rank and its loader's workers hold, and how much is left before the nearest limit."""

import mmap
import re
from pathlib import Path

from ...records.facts import MemoryLimit
from ..facts.machine import cgroups, read
from . import Sampled, Sampler
from .workers import MAX_WORKERS, worker_pids

# A cgroup's limit, its use, and the lines of memory.stat with the file cache: in version 2 and in version 1.
CGROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


class Memory(Sampler):
    """Reads the memory in use. Mapped files are left out, since the kernel can reclaim their pages."""

    # It is read for every packet, so that each reading matches the step sent with it.
    interval_s = 0.0
    cumulative = False

    def __init__(self, rank: Sampled) -> None:
        super().__init__(rank)
        self._status, self._meminfo = rank.root / "proc/self/status", rank.root / "proc/meminfo"
        self._host_bytes = 1024 * _number(read(self._meminfo), "MemTotal")
        self._cgroups = [
            (MemoryLimit("cgroup", int(limit), str(folder.stat().st_ino)), folder / usage, cache)
            for folder in cgroups("memory", rank.root)
            for name, usage, cache in CGROUP_FILES
            if (limit := read(folder / name)).isdecimal() and int(limit) < self._host_bytes
        ]
        self._others_shared: int | None = None
        self._workers: dict[int, int] = {}  # what each held when it was first seen

    def read(self) -> dict[str, float]:
        status, host = read(self._status), read(self._meminfo)
        if not (private := _number(status, "RssAnon")):
            return {}
        # Shared pages count only as far as the host's total has grown. Touching existing ones uses no memory.
        shared, on_host = _number(status, "RssShmem"), _number(host, "Shmem")
        if self._others_shared is None:
            self._others_shared = on_host - shared
        shared = max(min(shared, on_host - self._others_shared), 0)
        readings: dict[str, float] = {"memory_bytes": 1024 * (private + _number(status, "VmSwap") + shared)}
        if (workers := self._workers_bytes()) is not None:
            readings["worker_memory_bytes"] = workers
        if self._host_bytes:
            limits = [(1024 * _number(host, "MemAvailable"), MemoryLimit("host", self._host_bytes))]
            limits += [(limit.bytes - _used(usage, cache), limit) for limit, usage, cache in self._cgroups]
            left, self.counters["memory_limit"] = min(limits, key=lambda pair: pair[0])
            readings["memory_left_bytes"] = max(left, 0)
        return readings

    def _workers_bytes(self) -> float | None:
        """What the workers have gained since they started, which leaves out the pages that they inherited."""
        pids, held = worker_pids(), {}
        if not pids and not self._workers:
            return None
        for pid in pids[:MAX_WORKERS]:
            pages = read(self.rank.root / f"proc/{pid}/statm").split()
            if len(pages) > 2 and int(pages[1]):
                held[pid] = (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE
        if not held:
            return 0
        self._workers = {pid: min(self._workers.get(pid, size), size) for pid, size in held.items()}
        return (sum(held.values()) - sum(self._workers.values())) * max(len(pids) / MAX_WORKERS, 1)


def _used(usage: Path, cache: tuple[str, ...]) -> int:
    """A cgroup's memory without its file cache."""
    stats = read(usage.with_name("memory.stat"))
    return int(read(usage) or 0) - sum(_number(stats, name) for name in cache)


def _number(text: str, name: str) -> int:
    """The number on the line that begins with `name`, or 0."""
    found = re.search(rf"\n{name}:?\s+(\d+)", f"\n{text}")
    return int(found[1]) if found else 0
