"""The rank's open file descriptors, its threads and its process groups, and how many more it may have."""

import os
import sys

from ..facts.machine import cgroups, read
from . import Sampled, Sampler

if sys.platform != "win32":
    import resource


class Handles(Sampler):
    # It is read for every packet, so that each reading matches the step sent with it.
    interval_s = 0.0
    cumulative = False

    def __init__(self, rank: Sampled) -> None:
        super().__init__(rank)
        self._process = rank.root / "proc/self"
        self._cgroups = [
            (int(limit), folder / "pids.current")
            for folder in cgroups("pids", rank.root)
            if (limit := read(folder / "pids.max")).isdecimal()
        ]

    def read(self) -> dict[str, float]:
        try:
            # Linux gives the number as the folder's size from 6.2 on, which saves listing it.
            descriptors = os.stat(self._process / "fd").st_size or len(os.listdir(self._process / "fd"))
            threads = os.stat(self._process / "task").st_nlink - 2
        except OSError:
            return {}
        groups = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_pg_map", ())
        readings: dict[str, float] = {
            "descriptors": descriptors,
            "threads": threads,
            "process_groups": len(groups),
        }
        if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
            readings["descriptors_left"] = max(limit - descriptors, 0)
        if self._cgroups:
            readings["threads_left"] = max(
                min(most - int(read(used) or 0) for most, used in self._cgroups), 0
            )
        return readings
