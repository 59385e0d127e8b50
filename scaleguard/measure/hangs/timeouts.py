"""What torch knows of a collective that has not ended, and how long its process group will wait for it."""

import contextlib
import json
import math
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from types import FrameType
from typing import Any

from ...records.wording import printable
from ..stacks.frames import library_frames
from .position import C10D

# These give the flight recorder's contents as JSON, for NCCL and for the other backends.
_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")


@dataclass(frozen=True)
class Unfinished:
    name: str
    timeout_s: float


def unfinished_collective(thread: int) -> Unfinished | None:
    """The oldest unfinished collective that `thread` began. Under NCCL, the host's stack does not show it."""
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


def has_flight_recorder() -> bool:
    """Whether torch's flight recorder has recorded collectives of a backend that blocks the host."""
    with contextlib.suppress(Exception):  # This torch has no such recorder, or another format.
        return bool(
            json.loads(getattr(sys.modules["torch._C._distributed_c10d"], _DUMPS[1])(False, False))[
                "pg_status"
            ]
        )
    return False


def timeout_of_wait(unfinished: Unfinished | None, frames: list[FrameType], is_waiting: bool) -> float:
    """After how long torch ends the rank's wait. It is 0 where there is no wait, or that is not known."""
    if unfinished or not is_waiting:
        return unfinished.timeout_s if unfinished else 0.0
    calls = (frame.f_locals for module, _, frame in library_frames(frames) if module == C10D)
    given = next((variables for variables in calls if "group" in variables), None)
    if given is None:  # The group is not known, so this takes the one that waits longest.
        return max(_timeouts_s(lambda c10d: c10d._world.pg_map), default=0.0)
    if type(timeout := given.get("timeout")) is timedelta:
        return timeout.total_seconds()
    return max(_timeouts_s(lambda c10d: [given["group"] or c10d.GroupMember.WORLD]), default=0.0)


def collectives_begun() -> int:
    """How many collectives this rank has begun in the world group, by the backend's own count."""
    with contextlib.suppress(Exception):  # There is no process group, or its backend keeps no count.
        return int(sys.modules[C10D].GroupMember.WORLD._get_sequence_number_for_group())
    return 0


def shortest_timeout_s() -> float:
    return min(_timeouts_s(lambda c10d: c10d._world.pg_map), default=math.inf)


def _timeouts_s(groups_in: Callable[[Any], Iterable[Any]]) -> list[float]:
    found = []
    with contextlib.suppress(Exception):  # There is no process group, or it is being destroyed.
        for group in list(groups_in(sys.modules[C10D])):
            for device in group._device_types:
                with contextlib.suppress(AttributeError):  # MPI has no timeout.
                    found.append(group._get_backend(device).options._timeout.total_seconds())
    return [seconds for seconds in found if seconds > 0]
