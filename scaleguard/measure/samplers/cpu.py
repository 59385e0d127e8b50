"""The time that the training thread and the loader's workers spend on a core, and waiting for one."""

import time

import psutil

from ...background import Worker
from ...records.wording import cores_in
from ..facts.machine import cores_of, cpu_quota, read
from . import Sampled, Sampler
from .workers import MAX_WORKERS, scheduled, worker_pids

# Linux reports a core's time in these units, whatever its own clock's rate.
TICKS_PER_S = 100
# Each sum is made of these numbers of a core's line: user, nice and system, or steal.
CORE_TIMES = {"cores_busy_s": slice(0, 3), "cores_stolen_s": slice(7, 8)}


class Cpu(Sampler):
    # A verdict on the last few seconds needs readings from within them.
    interval_s = 0.0

    def __init__(self, rank: Sampled) -> None:
        super().__init__(rank)
        self._schedstat = rank.root / f"proc/self/task/{rank.thread}/schedstat"
        self._cgroup = quota[1] / "cpu.stat" if (quota := cpu_quota(rank.root)) else None
        self._workers: dict[int, tuple[float, float]] = {}
        self._sums = dict.fromkeys(("worker_cpu_s", "worker_queue_s", "worker_samples", *CORE_TIMES), 0.0)
        self._ticks: dict[tuple[str, str], int] = {}  # by core and sum

    def read(self) -> dict[str, float]:
        self._read_workers()
        self._read_cores()
        stats = dict(line.split()[:2] for line in read(self._cgroup).splitlines()) if self._cgroup else {}
        return self._sums | {
            "cpu_s": time.process_time(),
            "background_cpu_s": Worker.cpu_s,
            "run_queue_s": scheduled(self._schedstat)[1],
            "throttled_s": int(stats.get("throttled_usec", 0)) / 1e6
            + int(stats.get("throttled_time", 0)) / 1e9,
        }

    def _read_cores(self) -> None:
        """Add up the busy and the stolen time of the cores that the training thread may use."""
        own, ticks = cores_in(cores_of(self.rank.thread)), {}
        for core, *fields in (
            line.split(None, 9) for line in read(self.rank.root / "proc/stat").splitlines()
        ):
            if core[:3] == "cpu" and core[3:].isdecimal() and int(core[3:]) in own:
                for name, part in CORE_TIMES.items():
                    ticks[core, name] = now = sum(map(int, fields[part]))
                    self._sums[name] += (now - self._ticks.get((core, name), now)) / TICKS_PER_S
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
