"""Keeps the ranks in step through a key-value store. Every wait has a deadline and names who is missing."""

import contextlib
import itertools
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import msgspec
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from ..errors import ScaleGuardError
from ..records import wording
from .deadlines import first_line, within
from .launch import Launch

# Waiting ranks poll, ever more slowly, so that they leave the cores to the ranks that are measuring.
FIRST_POLL_S, LAST_POLL_S = 0.001, 0.025
RECONNECT_S = 0.1
# Rank 0 may serve the store, so it stays this long after a failure for the others to read the reason.
LINGER_S = 0.5
# A store that is alive answers within this long.
ANSWER_S = 2.0

T = TypeVar("T")

_probes = itertools.count()  # keeps apart the keys of several probes by one process
# Stores stay open, or a rank that goes on to `init_process_group` could reach rank 0's just as it closes.
_stores: dict[Launch, Store] = {}


class Meeting:
    def __init__(self, store: Store, launch: Launch, timeout_s: float) -> None:
        self.store = PrefixStore(f"scaleguard/probe/{launch.attempt}/{next(_probes)}", store)
        self.rank, self.world_size, self.timeout_s = launch.rank, launch.world_size, timeout_s
        self._launch = launch
        self._turn = 0

    def roll_call(self, introduction: T, kind: type[T]) -> list[T]:
        """The first `gather`, which also checks that the ranks form one job."""
        within(self.timeout_s, self._claim_rank)
        return self.gather(introduction, kind)

    def gather(self, value: T, kind: type[T], *, patience: float = 1) -> list[T]:
        """Every rank's `value`, in rank order. The wait may last `patience` times the timeout."""
        limit_s = patience * self.timeout_s
        lines = within(limit_s + ANSWER_S, lambda: self._exchange(msgspec.json.encode(value), limit_s))
        return [msgspec.json.decode(line, type=kind) for line in lines]

    def store_for(self, name: str) -> Store:
        """Gives a process group a part of the store that no other group uses."""
        return PrefixStore(name, self.store)

    def barrier(self) -> None:
        self.gather(0, int)

    def leave(self) -> None:
        """Rank 0 leaves last. The result is complete by now, so nothing here may lose it."""

        def sign_out() -> None:
            self.store.add("left", 1)
            if self.rank == 0:
                self._until(lambda: self.store.add("left", 0) >= self.world_size, self.timeout_s)

        with contextlib.suppress(RuntimeError):
            within(self.timeout_s + ANSWER_S, sign_out)

    def fail(self, reason: str) -> str:
        """Tell the other ranks of a failure.

        Returns the first reason that any rank gave, which is the cause.
        """
        with contextlib.suppress(RuntimeError):
            reason = within(ANSWER_S, lambda: self.store.compare_set("failure", "", reason)).decode()
            if self.rank == 0:
                time.sleep(LINGER_S)
        return reason

    def _claim_rank(self) -> None:
        size, variable = str(self.world_size), self._launch.size_variable
        if (agreed := self.store.compare_set("size", "", size).decode()) != size:
            raise ScaleGuardError(f"rank {self.rank} has {variable}={size}, but another rank has {agreed}")
        if self.store.add(f"claimed/{self.rank}", 1) > 1:
            raise ScaleGuardError(
                f"two processes both have rank {self.rank}: give each host its own node rank"
            )

    def _exchange(self, own: bytes, limit_s: float) -> list[bytes]:
        self._turn += 1
        keys = [f"{self._turn}/{rank}" for rank in range(self.world_size)]
        everyone = f"{self._turn}/all"
        self.store.set(keys[self.rank], own.decode())
        if self.store.add(f"{self._turn}/count", 1) == self.world_size:
            self.store.set(everyone, b"\n".join(self.store.multi_get(keys)).decode())
        if not self._until(lambda: self._is_set(everyone), limit_s):
            raise ScaleGuardError(
                self._missing([r for r, key in enumerate(keys) if not self.store.check([key])])
            )
        return self.store.get(everyone).split(b"\n")

    def _is_set(self, key: str) -> bool:
        if self.store.check([key]):
            return True
        if self.store.check(["failure"]):
            raise ScaleGuardError(self.store.get("failure").decode())
        return False

    def _missing(self, ranks: list[int]) -> str:
        who, waited = wording.ranks(ranks) if ranks else "a rank", f"{self.timeout_s:g} s"
        if self._turn > 1:
            return f"{who} stopped answering during the probe; look at the log there"
        launch = self._launch
        source = f" ({launch.size_variable})" if launch.size_variable else ""
        srun = " with srun" if launch.size_variable.startswith("SLURM") else ""
        return (
            f"{who} of {self.world_size}{source} did not show up within {waited}. Start the probe on every "
            f"rank{srun}, with the same MASTER_ADDR and MASTER_PORT, or raise --timeout"
        )

    @staticmethod
    def _until(done: Callable[[], bool], limit_s: float) -> bool:
        deadline, pause_s = time.monotonic() + limit_s, FIRST_POLL_S
        while not done():
            if time.monotonic() > deadline:
                return False
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, LAST_POLL_S)
        return True


def open_store(launch: Launch, timeout_s: float) -> Store:
    if launch.world_size == 1:
        return HashStore()
    if launch not in _stores:
        _stores[launch] = _connect(launch, timeout_s)
    return _stores[launch]


def _connect(launch: Launch, timeout_s: float) -> Store:
    serves = launch.rank == 0 and not launch.agent_store
    where = f"{launch.address}:{launch.port}"
    if not serves:
        _await_server(launch, timeout_s)
    try:
        return within(
            timeout_s,
            lambda: TCPStore(
                # It listens on every address, and a pod often cannot reach itself by its service's name.
                "localhost" if serves else launch.address,
                launch.port,
                is_master=serves,
                timeout=timedelta(seconds=timeout_s),
                wait_for_workers=False,
                multi_tenant=True,
            ),
        )
    except RuntimeError as error:
        failed = f"listen at {where}; choose another MASTER_PORT" if serves else f"join rank 0 at {where}"
        raise ScaleGuardError(f"rank {launch.rank} cannot {failed}: {first_line(error)}") from None


def _await_server(launch: Launch, timeout_s: float) -> None:
    # torch's own client overruns its timeout, and prints a C++ stack for each retry.
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            left_s = max(deadline - time.monotonic(), RECONNECT_S)
            socket.create_connection((launch.address, launch.port), left_s).close()
            return
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline:
                raise ScaleGuardError(
                    f"rank 0 did not show up at {launch.address}:{launch.port} within {timeout_s:g} s "
                    f"({getattr(error, 'strerror', None) or error}). Check that it runs, MASTER_ADDR, "
                    "MASTER_PORT and the firewall, or raise --timeout"
                ) from None
            time.sleep(RECONNECT_S)
