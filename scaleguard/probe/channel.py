"""Process groups of the probe's own. They are not registered with torch, so a caller's stay as they are."""

import contextlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .deadlines import within
from .meeting import Meeting

# NCCL finds its topology and connects on a group's first use, which takes seconds however good the link is.
NCCL_CONNECT_S = 30.0


@dataclass(frozen=True)
class Transport:
    """Opens groups on one backend, and makes and waits for their messages."""

    meeting: Meeting
    backend: str
    device: torch.device
    _on_nccl: list[Any] = field(default_factory=list)  # the groups that are open

    @property
    def connect_s(self) -> float:
        """How long opening a group may take, on top of the timeout."""
        return NCCL_CONNECT_S if self.backend == "nccl" else 0.0

    def open(self, name: str, members: Sequence[int]) -> Any:
        store = self.meeting.store_for(name)
        place, timeout = members.index(self.meeting.rank), timedelta(seconds=self.meeting.timeout_s)
        if self.backend == "gloo":
            # gloo retries a connection for five times its timeout, even after the peer has given up.
            return within(
                self.meeting.timeout_s, lambda: dist.ProcessGroupGloo(store, place, len(members), timeout)
            )
        options = dist.ProcessGroupNCCL.Options()
        # NCCL's watchdog ends the process, so our own deadlines must come first.
        limit_s = self.meeting.timeout_s + self.connect_s
        options._timeout = timedelta(seconds=2 * limit_s)
        group = dist.ProcessGroupNCCL(store, place, len(members), options)
        self._on_nccl.append(group)
        within(limit_s, lambda: self._connect(group, place, len(members), limit_s))
        return group

    def _connect(self, group: Any, place: int, members: int, limit_s: float) -> None:
        """Makes NCCL connect now.

        It does so on first use, for collectives and for each direction of a pair.
        """
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            self.finish([group.allreduce([self.message(4)])], limit_s)
            for sender in (0, 1) if members == 2 else ():
                move = group.send if place == sender else group.recv
                self.finish([move([self.message(4)], 1 - place, 0)], limit_s)

    def close(self, group: Any) -> None:
        # NCCL holds GPU memory until a group is shut down. gloo's groups end with their last reference.
        if self.backend == "nccl" and (shut := getattr(group, "shutdown", getattr(group, "_shutdown", None))):
            shut()
        self._on_nccl[:] = [other for other in self._on_nccl if other is not group]

    def abort(self) -> None:
        """End NCCL's unfinished kernels, which would otherwise block the caller's stream for good."""
        while self._on_nccl:
            group = self._on_nccl.pop()
            with contextlib.suppress(AttributeError, RuntimeError):
                within(self.meeting.timeout_s, lambda group=group: group.abort())  # type: ignore[misc]

    def message(self, bytes_: int) -> torch.Tensor:
        return torch.zeros(max(bytes_ // 4, 1), dtype=torch.float32, device=self.device)

    def finish(self, works: Iterable[Any] = (), limit_s: float | None = None) -> None:
        """Block until `works` are done. On a GPU, `wait` alone only orders the streams."""
        for work in works:
            work.wait()
        if self.device.type == "cuda":
            # Synchronising would wait for ever for a peer that is gone.
            done, limit_s = torch.cuda.Event(), limit_s or self.meeting.timeout_s
            done.record(torch.cuda.current_stream(self.device))
            deadline = time.monotonic() + limit_s
            while not done.query():
                if time.monotonic() > deadline:
                    raise RuntimeError(f"no answer within {limit_s:g} s")

    def highest(self, group: Any, value: float) -> float:
        """The largest of the members' values, so that all of them decide alike."""
        shared = torch.tensor([value], dtype=torch.float64, device=self.device)
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self.finish([group.allreduce([shared], options)])
        return float(shared.item())
