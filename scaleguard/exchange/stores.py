"""Opens the key-value store that packets travel through."""

import contextlib
import functools
import os
import socket
import zlib
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist

from ..paths import GIT_IGNORE, hide_from_git

CONNECT_TIMEOUT = timedelta(seconds=30)
REACH_TIMEOUT_S = 2.0
# One of these tells Horovod or BytePS jobs that share an output_dir apart.
JOB_VARIABLES = (
    "HOROVOD_GLOO_RENDEZVOUS_ADDR",
    "HOROVOD_GLOO_RENDEZVOUS_PORT",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "DMLC_PS_ROOT_URI",
    "DMLC_PS_ROOT_PORT",
)


class Store(Protocol):
    """The part of `torch.distributed.Store` that we use. None of these calls waits for a key."""

    def compare_set(self, key: str, expected: Any, desired: Any, /) -> bytes: ...
    def multi_get(self, keys: list[str], /) -> list[bytes]: ...
    def multi_set(self, keys: list[str], values: list[Any], /) -> None: ...
    def delete_key(self, key: str, /) -> bool: ...


def choose_store(named: Any, output_dir: Path) -> Any:
    """Picks the store without opening it. It runs on the training thread, while the process group exists."""
    if named is not None:
        return named
    if dist.is_available() and dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    job = zlib.crc32(os.fsencode(" ".join(os.environ.get(name, "") for name in JOB_VARIABLES)))
    return FolderStore(output_dir / f".exchange-{job:08x}")


def connect(chosen: Any, rank: int) -> Store:
    """Opens a separate connection, because the training thread may be blocked on the job's own."""
    store: Any
    if isinstance(chosen, str):
        host, _, port = chosen.rpartition(":")
        if rank == 0:
            _serve(int(port))
        # The server listens on every address, and a pod often cannot reach itself by its service's name.
        store = _tcp_store("localhost" if rank == 0 else host.strip("[]"), int(port))
    elif isinstance(inner := innermost(chosen), dist.TCPStore):
        store = chosen.clone() if hasattr(chosen, "clone") else _tcp_store(inner.host, inner.port)
    else:  # file and hash stores hold no lock while they wait
        store = chosen
    return store  # type: ignore[no-any-return]


def check_reachable(chosen: Any, rank: int) -> None:
    """Raise OSError if the store's server takes no connection. torch would keep trying, and print each
    try."""
    if isinstance(chosen, str):
        host, _, port = chosen.rpartition(":")
        address = (host.strip("[]"), int(port)) if rank else None
    else:
        address = (inner.host, inner.port) if isinstance(inner := innermost(chosen), dist.TCPStore) else None
    if address:
        socket.create_connection(address, REACH_TIMEOUT_S).close()


@functools.cache
def _serve(port: int) -> Any:
    """Opens the store's server, once.

    If it closed, a rank that begins its next run early could join it then.
    """
    return _tcp_store("localhost", port, serves=True)


def _tcp_store(host: str, port: int, serves: bool = False) -> Any:
    # Some builds of torch lack libuv, and then refuse even a client that asks for it.
    return dist.TCPStore(host, port, None, serves, CONNECT_TIMEOUT, wait_for_workers=False, use_libuv=False)


def innermost(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


class FolderStore:
    """A file per key, in a folder that all ranks see. torch's FileStore never shrinks, so it would not do.

    `compare_set` is not atomic, and need not be: each key has one writer at a time.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        try:
            current = self._path(key).read_bytes()
        except FileNotFoundError:
            return expected
        if current != expected:
            return current
        self.multi_set([key], [desired])
        return desired

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return [self._path(key).read_bytes() for key in keys]

    def multi_set(self, keys: Sequence[str], values: Sequence[bytes]) -> None:
        for key, value in zip(keys, values, strict=True):
            if not self._folder.is_dir():
                self._folder.mkdir(parents=True, exist_ok=True)
                hide_from_git(self._folder)
            draft = self._path(f"{key}.{os.getpid()}.tmp")
            draft.write_bytes(value)
            draft.replace(self._path(key))

    def delete_key(self, key: str) -> bool:
        self._path(key).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the folder goes with its last key
            if os.listdir(self._folder) == [GIT_IGNORE]:
                (self._folder / GIT_IGNORE).unlink()
            self._folder.rmdir()
        return True

    def _path(self, key: str) -> Path:
        return self._folder / key.replace("/", "-")
