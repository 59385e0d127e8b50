"""Where each rank runs: its host, its machine, its device, and the interface that its traffic takes."""

import contextlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from msgspec import Struct

from ..errors import ScaleGuardError
from ..measure.facts.environment import host_and_node
from ..measure.gpu.properties import uuid_of
from ..records import wording
from ..records.facts import Interface
from ..records.links import ProbedHost

# Less traffic than this is the store and the host's other business, not a transfer of the probe.
MIN_TRAFFIC_BYTES = 2**20
LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


class Place(Struct, frozen=True):
    hostname: str
    machine: str  # the kernel's boot id
    network: str  # the network namespace: containers may share a hostname and still have a link between them
    gpus: tuple[str, ...]  # the visible ones that NCCL could use
    backend: str | None  # what the user asked for
    own_gpu: int | None = None  # the GPU that this process uses already, or that its local rank implies


def this_place(backend: str | None) -> Place:
    machine = hostname = host_and_node(os.environ)[0]
    network = ""
    with contextlib.suppress(OSError):  # Linux only
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network = os.readlink("/proc/self/ns/net")
    visible = torch.cuda.device_count() if dist.is_nccl_available() else 0
    local_rank = next(filter(str.isdecimal, (os.environ.get(name, "") for name in LOCAL_RANKS)), None)
    own = torch.cuda.current_device() if torch.cuda.is_initialized() else local_rank and int(local_rank)
    gpus = tuple(uuid_of(index) or str(index) for index in range(visible))
    return Place(hostname, machine, network, gpus, backend, own if isinstance(own, int) else None)


def hosts_of(places: Sequence[Place]) -> list[ProbedHost]:
    ranks: dict[tuple[str, str, str], list[int]] = {}
    for rank, place in enumerate(places):
        ranks.setdefault((place.hostname, place.machine, place.network), []).append(rank)
    namesakes = Counter(hostname for hostname, _, _ in ranks)
    machines = {machine: index for index, machine in enumerate(dict.fromkeys(p.machine for p in places))}
    return [
        ProbedHost(
            name=name if namesakes[name] == 1 else f"{name}#{own[0]}", ranks=own, machine=machines[machine]
        )
        for (name, machine, _), own in ranks.items()
    ]


def choose_devices(places: Sequence[Place]) -> tuple[str, list[int | None]]:
    """The backend, and the index of each rank's GPU. NCCL needs a GPU of its own for every rank."""
    asked = {place.backend for place in places}
    if len(asked) > 1:
        raise ScaleGuardError("the ranks were given different values of --backend")
    taken: set[tuple[str, str]] = set()
    indices: list[int | None] = [None] * len(places)
    for only_own in (True, False):
        for rank, place in enumerate(places):
            for index, gpu in enumerate(place.gpus):
                wanted = indices[rank] is None and (index == place.own_gpu or not only_own)
                if wanted and (place.machine, gpu) not in taken:
                    indices[rank] = index
                    taken.add((place.machine, gpu))
    without = [rank for rank, index in enumerate(indices) if index is None]
    if without and asked == {"nccl"}:
        raise ScaleGuardError(
            f"nccl needs a GPU for every rank, and {wording.ranks(without)} found none: use --backend gloo"
        )
    return ("gloo", [None] * len(places)) if without or asked == {"gloo"} else ("nccl", indices)


def sent_bytes() -> dict[str, int]:
    with contextlib.suppress(OSError):
        return {name: counters.bytes_sent for name, counters in psutil.net_io_counters(pernic=True).items()}
    return {}


def carrier(
    interfaces: Sequence[Interface], before: Mapping[str, int], after: Mapping[str, int]
) -> Interface:
    """The physical interface that sent the most between two readings, or a nameless one if none sent enough.

    None does in a container with a virtual interface, or with RDMA, which bypasses these counters.
    """
    sent = {name: after[name] - before.get(name, 0) for name in after}
    physical = [interface for interface in interfaces if interface.physical]
    busiest = max(physical, key=lambda interface: sent.get(interface.name, 0), default=Interface())
    # A bond or a bridge counts the same bytes as the port below it, so the port need not be the very busiest.
    enough = max(MIN_TRAFFIC_BYTES, max(sent.values(), default=0) / 4)
    return busiest if sent.get(busiest.name, 0) >= enough else Interface()
