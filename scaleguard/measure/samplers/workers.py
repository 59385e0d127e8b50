"""Finds a rank's loader workers, and reads what the scheduler has counted for a thread or a process."""

import multiprocessing.process
from pathlib import Path

from ..facts.machine import cores_of, read

# Only this many of a loader's workers are read. The others are taken to be like them.
MAX_WORKERS = 16


def worker_pids() -> list[int]:
    """Finds multiprocessing's daemon children without `active_children()`, which would reap them."""
    pids = []
    for child in list(getattr(multiprocessing.process, "_children", ())):
        if child.daemon and (popen := getattr(child, "_popen", None)) and popen.returncode is None:
            pids.append(popen.pid)
    return sorted(pids)


def shared_cores() -> str | None:
    """The affinity mask that all workers have: empty where they differ, and None where there is no worker."""
    masks = {cores_of(pid) for pid in worker_pids()[:MAX_WORKERS]} - {""}
    return masks.pop() if len(masks) == 1 else "" if masks else None


def scheduled(schedstat: Path) -> tuple[float, float]:
    """The seconds that a task has spent on a core, and those that it has spent waiting for one."""
    fields = read(schedstat).split()
    return (int(fields[0]) / 1e9, int(fields[1]) / 1e9) if len(fields) >= 2 else (0.0, 0.0)
