"""Reads from the launcher's variables which rank this process is, and where the ranks meet."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import ScaleGuardError

DEFAULT_PORT = 29500  # torch's
# Jobs that share a SLURM node get ports of their own, below the range that the kernel hands out.
SLURM_FIRST_PORT, SLURM_PORTS = 15_000, 10_000
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class _Names:
    rank: str
    size: str
    local_size: str = ""
    prefix: str = ""  # of the launcher's own names for MASTER_ADDR and MASTER_PORT


# The innermost launcher comes first: torchrun and mpirun are themselves started under SLURM.
_LAUNCHERS = (
    _Names("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),  # torchrun and PyTorchJob
    _Names("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Names("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _Names("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
    _Names("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    _Names("SLURM_PROCID", "SLURM_NTASKS"),
    _Names("PET_NODE_RANK", "PET_NNODES", prefix="PET_"),  # a TrainJob without torchrun: one rank a pod
)


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    world_size: int = 1
    size_variable: str = ""  # which one gave the world size, for messages
    address: str = LOOPBACK
    port: int = DEFAULT_PORT
    agent_store: bool = False  # torchrun serves the store, so rank 0 must not
    attempt: str = "0"  # torchrun's store outlives a restart


def read_launch(environ: Mapping[str, str]) -> Launch:
    """Reads the launcher's variables. A process without any is rank 0 of 1."""
    given = {name: value.strip() for name, value in environ.items() if value.strip()}
    names = next((names for names in _LAUNCHERS if names.rank in given and names.size in given), None)
    if names is None:
        for one, other in (("WORLD_SIZE", "RANK"), ("RANK", "WORLD_SIZE")):
            if one in given and _number(given, one) > (one == "WORLD_SIZE"):
                raise ScaleGuardError(f"{one} is {given[one]} but {other} is not set: set both on every rank")
        return Launch()
    rank, world_size = _number(given, names.rank), _number(given, names.size)
    if rank >= world_size:
        raise ScaleGuardError(
            f"{names.rank} is {rank} but {names.size} is {world_size}: ranks count from 0, over all hosts"
        )
    if world_size == 1:
        return Launch()
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if names.prefix + name in given:
            given.setdefault(name, given[names.prefix + name])
    return Launch(
        rank=rank,
        world_size=world_size,
        size_variable=names.size,
        address=_address(given, all_local=given.get(names.local_size) == str(world_size)),
        port=_port(given),
        agent_store=given.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        attempt=given.get("TORCHELASTIC_RESTART_COUNT", "0"),
    )


def first_node(node_list: str) -> str:
    """The first name in SLURM's notation: "gpu[07-09,12]-ib,cpu1" gives "gpu07-ib"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _address(given: Mapping[str, str], all_local: bool) -> str:
    if "MASTER_ADDR" in given:
        return given["MASTER_ADDR"]
    if all_local:
        return LOOPBACK
    for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"):
        if name in given:
            return first_node(given[name])
    raise ScaleGuardError(
        "MASTER_ADDR is not set: give every rank the name or address of rank 0's host "
        "(with Open MPI, `mpirun -x MASTER_ADDR=HOST`)"
    )


def _port(given: Mapping[str, str]) -> int:
    if "MASTER_PORT" in given:
        if not 0 < (port := _number(given, "MASTER_PORT")) < 2**16:
            raise ScaleGuardError(f"MASTER_PORT is {port}; a port is from 1 to 65535")
        return port
    if "SLURM_JOB_ID" in given:
        return SLURM_FIRST_PORT + _number(given, "SLURM_JOB_ID") % SLURM_PORTS
    return DEFAULT_PORT


def _number(given: Mapping[str, str], name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", given[name]):
        raise ScaleGuardError(f"{name} is {given[name]!r}; it must be a whole number, 0 or more")
    return int(given[name])
