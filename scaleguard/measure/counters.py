"""Counts what the kernel and torch count, from the end of warm-up on, off the training thread."""

import multiprocessing.process
import sys
import time
from pathlib import Path

import psutil

from ..records.facts import Counters
from .gpu import GpuSampler
from .machine import ROOT, cores_of, cpu_quota, rdma_ports, read

# Of a loader's workers, this many are read; the others are taken to be like them.
MAX_WORKERS = 16


class CounterReader:
    """`thread` is the training thread's native id."""

    def __init__(self, thread: int, gpu: GpuSampler | None, root: Path = ROOT) -> None:
        self._root, self._gpu = root, gpu
        self._schedule = root / f"proc/self/task/{thread}/schedstat"
        self._throttling = quota[1] / "cpu.stat" if (quota := cpu_quota(root)) else None
        self._ports = rdma_ports(root)
        self._verbs_loaded = _verbs_loaded(root) if self._ports else None
        self._workers = {pid: self._times_of(pid) for pid in _worker_pids()}
        self._worker_cpu_s = self._worker_queue_s = 0.0
        self._worker_samples = 0
        self._worker_cores = ""
        self._first = self._totals()

    def read(self) -> Counters:
        self._read_workers()
        now, first = self._totals(), self._first
        return Counters(
            seconds=now.seconds - first.seconds,
            cpu_s=now.cpu_s - first.cpu_s,
            run_queue_s=max(now.run_queue_s - first.run_queue_s, 0),
            throttled_s=now.throttled_s - first.throttled_s,
            worker_cpu_s=self._worker_cpu_s,
            worker_queue_s=self._worker_queue_s,
            worker_cores=self._worker_cores,
            worker_samples=self._worker_samples,
            sent_bytes={
                name: sent - first.sent_bytes[name]
                for name, sent in now.sent_bytes.items()
                if sent > first.sent_bytes.get(name, sent)
            },
            rdma_sent_bytes=None
            if now.rdma_sent_bytes is None
            else now.rdma_sent_bytes - (first.rdma_sent_bytes or 0),
            verbs_loaded=self._verbs_loaded,
            gpu=self._gpu.sample() if self._gpu else None,
            compilations=max(now.compilations - first.compilations, 0),
        )

    def _totals(self) -> Counters:
        words = [read(port / "counters/port_xmit_data") for port in self._ports]
        return Counters(
            seconds=time.monotonic(),
            cpu_s=time.process_time(),
            run_queue_s=_scheduled(self._schedule)[1],
            throttled_s=_throttled_s(self._throttling) if self._throttling else 0.0,
            sent_bytes=_sent_bytes(self._root),
            # InfiniBand counts in words of four bytes.
            rdma_sent_bytes=4 * sum(map(int, words)) if words and all(map(str.isdecimal, words)) else None,
            compilations=_compilations(),
        )

    def _read_workers(self) -> None:
        pids = _worker_pids()
        workers = {pid: self._times_of(pid) for pid in pids[:MAX_WORKERS]}
        for pid, (cpu_s, queue_s) in workers.items():
            before = self._workers.get(pid, (0.0, 0.0))
            self._worker_cpu_s += max(cpu_s - before[0], 0) * len(pids) / len(workers)
            self._worker_queue_s += max(queue_s - before[1], 0) * len(pids) / len(workers)
        self._workers = workers
        if workers:
            self._worker_samples += 1
            masks = {cores_of(pid) for pid in workers} - {""}
            # Workers pinned to a core each do not share one mask.
            self._worker_cores = masks.pop() if len(masks) == 1 else "" if masks else self._worker_cores

    def _times_of(self, pid: int) -> tuple[float, float]:
        times = _scheduled(self._root / f"proc/{pid}/schedstat")
        try:
            return times if times[0] else (sum(psutil.Process(pid).cpu_times()[:2]), 0.0)
        except psutil.Error:
            return times


def _worker_pids() -> list[int]:
    """Loader workers are multiprocessing's daemons. `active_children()` would reap them unasked."""
    pids = []
    for child in list(getattr(multiprocessing.process, "_children", ())):
        if child.daemon and (popen := getattr(child, "_popen", None)) and popen.returncode is None:
            pids.append(popen.pid)
    return sorted(pids)


def _scheduled(path: Path) -> tuple[float, float]:
    """Seconds on a core, and seconds waiting for one."""
    fields = read(path).split()
    return (int(fields[0]) / 1e9, int(fields[1]) / 1e9) if len(fields) >= 2 else (0.0, 0.0)


def _throttled_s(path: Path) -> float:
    stats = dict(line.split()[:2] for line in read(path).splitlines())
    return int(stats.get("throttled_usec", 0)) / 1e6 + int(stats.get("throttled_time", 0)) / 1e9


def _sent_bytes(root: Path) -> dict[str, int]:
    lines = (line.partition(":") for line in read(root / "proc/self/net/dev").splitlines()[2:])
    return {name.strip(): int(fields[8]) for name, _, rest in lines if len(fields := rest.split()) > 8}


def _verbs_loaded(root: Path) -> bool | None:
    try:
        with open(root / "proc/self/maps", "rb") as maps:
            return any(b"libibverbs" in line for line in maps)
    except OSError:
        return None


def _compilations() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))
