"""What torch knows of a collective that has not ended, and how long its process group will wait for it."""

import contextlib
import json
import math
import sys
import threading
from dataclasses import dataclass
from typing import Any

from ..records.wording import printable

# These give the flight recorder's contents as JSON, for NCCL and for the other backends.
_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")


@dataclass(frozen=True)
class Unfinished:
    name: str
    timeout_s: float


def unfinished_collective(thread: int) -> Unfinished | None:
    """The oldest one that `thread` has begun. Under NCCL, nothing in the host's stack shows it."""
    others = {str(one.ident) for one in threading.enumerate() if one.ident != thread}
    for name in _DUMPS:
        with contextlib.suppress(Exception):  # This torch has no such recorder, or another format.
            dump = getattr(sys.modules["torch._C._distributed_c10d"], name)
            # The counts come without a call into CUDA, unlike the entries.
            counts = json.loads(dump(False, False))["pg_status"].values()
            if any(one["last_enqueued_collective"] != one["last_completed_collective"] for one in counts):
                for entry in json.loads(dump(True, True))["entries"]:
                    if not entry["retired"] and entry.get("thread_id") not in others:
                        operation = entry["profiling_name"].rpartition(":")[2]
                        return Unfinished(printable(operation), entry["timeout_ms"] / 1000)
    return None


def timeout_of_wait(unfinished: Unfinished | None, is_waiting: bool) -> float:
    """After how long torch ends the rank's wait. It is 0 where there is no wait, or that is not known."""
    if unfinished:
        return unfinished.timeout_s
    timeouts = _timeouts_s(only_the_world=True) if is_waiting else []
    return min(timeouts, default=0.0)


def shortest_timeout_s() -> float:
    return min(_timeouts_s(only_the_world=False), default=math.inf)


def _timeouts_s(only_the_world: bool) -> list[float]:
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    found = []
    with contextlib.suppress(Exception):  # There is no process group, or it is being destroyed.
        for group in [c10d.GroupMember.WORLD] if only_the_world else list(c10d._world.pg_map):
            for device in group._device_types:
                with contextlib.suppress(AttributeError):  # MPI has no timeout.
                    found.append(group._get_backend(device).options._timeout.total_seconds())
    return [seconds for seconds in found if seconds > 0]
