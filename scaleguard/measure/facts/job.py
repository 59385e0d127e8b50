"""Which job this process is part of."""

import sys
from dataclasses import dataclass
from types import ModuleType

import torch.distributed as dist

LIBRARIES = ("horovod.torch", "byteps.torch")


@dataclass(frozen=True)
class Job:
    rank: int = 0
    world_size: int = 1
    backend: str | None = None
    library: ModuleType | None = None  # Horovod or BytePS, where there is no process group

    def backend_for(self, device_kind: str) -> str | None:
        """The backend that carries that device's tensors, out of a list such as "cpu:gloo,cuda:nccl"."""
        by_kind = dict(entry.partition(":")[::2] for entry in (self.backend or "").split(","))
        return by_kind.get(device_kind) or self.backend


def _running_library() -> ModuleType | None:
    for name in LIBRARIES:
        try:
            if sys.modules[name].size() > 0:
                return sys.modules[name]
        except (KeyError, AttributeError, ValueError):  # not imported, not built, or not initialised
            continue
    return None


def find_job() -> Job:
    """Finds the job by asking torch and Horovod directly. Ignite's `idist.get_rank()` can be a collective."""
    if dist.is_available() and dist.is_initialized():
        backend = str(dist.get_backend())
        if backend == "undefined":  # The job named none, and torch has chosen one for each kind of device.
            backend = dist.get_backend_config()
        return Job(dist.get_rank(), dist.get_world_size(), backend)
    if library := _running_library():
        return Job(library.rank(), library.size(), library.__name__.partition(".")[0], library)
    return Job()
