"""Process groups of the probe's own. They are not registered with torch, so a caller's stay as they are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .deadlines import within
from .meeting import Meeting


@dataclass(frozen=True)
class Transport:
    """Opens groups on one backend, and makes and waits for their messages."""

    meeting: Meeting
    backend: str
    device: torch.device

    def open(self, name: str, members: Sequence[int]) -> Any:
        store = self.meeting.store_for(name)
        place, timeout = members.index(self.meeting.rank), timedelta(seconds=self.meeting.timeout_s)
        if self.backend == "gloo":
            # gloo retries a connection for five times its timeout, even after the peer has given up.
            return within(
                self.meeting.timeout_s, lambda: dist.ProcessGroupGloo(store, place, len(members), timeout)
            )
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupNCCL(store, place, len(members), options)

    def close(self, group: Any) -> None:
        # NCCL holds GPU memory for each group until then. gloo's go with their last reference.
        if self.backend == "nccl" and (shut := getattr(group, "shutdown", getattr(group, "_shutdown", None))):
            shut()

    def message(self, bytes_: int) -> torch.Tensor:
        return torch.zeros(max(bytes_ // 4, 1), dtype=torch.float32, device=self.device)

    def finish(self, works: Iterable[Any] = ()) -> None:
        """Block until `works` are done. On a GPU, `wait` alone only orders the streams."""
        for work in works:
            work.wait()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def highest(self, group: Any, value: float) -> float:
        """The largest of the members' values, so that all of them decide alike."""
        shared = torch.tensor([value], dtype=torch.float64, device=self.device)
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self.finish([group.allreduce([shared], options)])
        return float(shared.item())
