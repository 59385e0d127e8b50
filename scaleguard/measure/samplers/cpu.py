"""The time that the training thread and the loader's workers spend on a core, and waiting for one."""

import time

import psutil

from ...records.wording import cores_in
from ..machine import cores_of, cpu_quota, read
from ..workers import MAX_WORKERS, scheduled, worker_pids
from . import Sampled, Sampler

# Linux reports a core's time in these units, whatever its own clock's rate.
TICKS_PER_S = 100


class Cpu(Sampler):
    # A verdict on the last few seconds needs readings from within them.
    interval_s = 0.0

    def __init__(self, rank: Sampled) -> None:
        super().__init__(rank)
        self._schedstat = rank.root / f"proc/self/task/{rank.thread}/schedstat"
        self._cgroup = quota[1] / "cpu.stat" if (quota := cpu_quota(rank.root)) else None
        self._workers: dict[int, tuple[float, float]] = {}
        self._sums = dict.fromkeys(("worker_cpu_s", "worker_queue_s", "worker_samples", "cores_busy_s"), 0.0)
        self._ticks: dict[int, int] = {}  # by core

    def read(self) -> dict[str, float]:
        self._read_workers()
        self._read_cores()
        stats = dict(line.split()[:2] for line in read(self._cgroup).splitlines()) if self._cgroup else {}
        return self._sums | {
            "cpu_s": time.process_time(),
            "run_queue_s": scheduled(self._schedstat)[1],
            "throttled_s": int(stats.get("throttled_usec", 0)) / 1e6
            + int(stats.get("throttled_time", 0)) / 1e9,
        }

    def _read_cores(self) -> None:
        """Count the time that any process has run on the cores that the training thread may use."""
        own, ticks = cores_in(cores_of(self.rank.thread)), {}
        for name, *fields in (
            line.split(None, 4) for line in read(self.rank.root / "proc/stat").splitlines()
        ):
            if name[:3] == "cpu" and name[3:].isdecimal() and int(name[3:]) in own:
                ticks[int(name[3:])] = sum(map(int, fields[:3]))  # These are user, nice and system.
        grown = sum(now - self._ticks.get(core, now) for core, now in ticks.items())
        self._sums["cores_busy_s"] += grown / TICKS_PER_S
        self._ticks = ticks

    def _read_workers(self) -> None:
        pids = worker_pids()
        workers = {pid: self._times_of(pid) for pid in pids[:MAX_WORKERS]}
        for pid, (cpu_s, queue_s) in workers.items():
            before = self._workers.get(pid, (0.0, 0.0))
            self._sums["worker_cpu_s"] += max(cpu_s - before[0], 0) * len(pids) / len(workers)
            self._sums["worker_queue_s"] += max(queue_s - before[1], 0) * len(pids) / len(workers)
        self._sums["worker_samples"] += bool(workers)
        self._workers = workers

    def _times_of(self, pid: int) -> tuple[float, float]:
        times = scheduled(self.rank.root / f"proc/{pid}/schedstat")
        try:
            return times if times[0] else (sum(psutil.Process(pid).cpu_times()[:2]), 0.0)
        except psutil.Error:
            return times
