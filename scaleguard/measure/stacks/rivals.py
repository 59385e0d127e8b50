"""Finds the program's other threads that keep the GIL from training, and counts their time on a core."""

import sys
import threading
import time

from .frames import Stack, frames_of, stack_of

# A thread that has been on a core for less than this share of the time is not what the sampler waited for.
BUSY = 0.25
# A thread that goes on running for this long while the sampler has the GIL does not need it.
WATCH_S = 0.0002
MAX_THREADS = 256


def _cpu_s(native_thread: int) -> float | None:
    """A thread's CPU time, or None.

    The clock's id is computed as Linux does it, because `pthread_getcpuclockid` can crash on a thread that
    has ended.
    """
    try:
        return time.clock_gettime(~native_thread << 3 | 6)
    except OSError:
        return None


class Rivals:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._read: dict[int, float] = {}  # by native id: the time on a core at the sampler's last look
        self._read_at = time.monotonic()
        self._counted: dict[int, float] = {}  # the same at the last step's end, for the known rivals

    def holder(self, *training: int | None) -> Stack | None:
        """The stack of the thread that the sampler has just waited for, unless that is one of `training`."""
        threads = {
            one.native_id: one.ident for one in list(vars(threading)["_active"].values())[:MAX_THREADS]
        }
        if sys.platform != "linux" or len(threads) < 2:
            return None
        before, then, self._read_at = self._read, self._read_at, time.monotonic()
        self._read = {one: seconds for one in threads if one and (seconds := _cpu_s(one)) is not None}
        used = {one: seconds - before.get(one, 0.0) for one, seconds in self._read.items()}
        own_s = max((seconds for one, seconds in used.items() if threads[one] in training), default=0.0)
        others = [one for one in used if threads[one] not in training]
        busy = [one for one in others if used[one] >= max(BUSY * (self._read_at - then), own_s / 2)]
        if not busy or not before:
            return None
        while (watched_s := time.monotonic() - self._read_at) < WATCH_S:
            pass
        waiting = [one for one in busy if (_cpu_s(one) or 0.0) - self._read[one] < watched_s / 2]
        if (rival := max(waiting, key=used.__getitem__, default=None)) is None:
            return None
        self._counted.setdefault(rival, self._read[rival])
        return stack_of(frames_of(threads[rival])) or None

    def new_cpu_s(self) -> float:
        """The rivals' time on a core since the last call. The training thread calls this."""
        total_s = 0.0
        for rival, before in self._counted.copy().items():
            if (seconds := _cpu_s(rival)) is None:
                del self._counted[rival]
            else:
                total_s, self._counted[rival] = total_s + max(seconds - before, 0.0), seconds
        return total_s


RIVAL_THREADS = Rivals()
