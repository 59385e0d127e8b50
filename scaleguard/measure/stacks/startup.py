"""Accounts for a rank's time before its steps, from samples of its stack."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from ...imported import IMPORTS_ENDED_AT
from ...records.launch import Launch, StackSeconds
from ...records.packet import RENDEZVOUS
from ..hangs.position import Position
from .frames import Stack, as_record, is_own, stack_of

MAX_STACKS, MAX_SENT_STACKS = 512, 8
# A stack that took less is not worth sending.
MIN_STACK_S = 0.5


def runs_a_script(frames: list[FrameType]) -> bool:
    """Whether the process exists for the user's program. A notebook or a worker pool was there before."""
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    starts = (frame for frame in reversed(frames) if frame.f_code.co_name in ("<module>", "_bootstrap"))
    first = next(starts, None)
    if first is None or is_interactive:
        return False
    is_installed_command = Path(first.f_code.co_filename).parent == Path(sys.executable).parent
    return first.f_code.co_name == "_bootstrap" or (is_own(first) and not is_installed_command)


class Startup:
    def __init__(self, from_process_start: bool) -> None:
        """Must be called on the program's own thread, whose scheduler statistics it reads."""
        self._parts: Counter[str] = Counter()
        self._stacks: Counter[Stack] = Counter()
        self._looked_at = now = time.monotonic()
        self._warming_up: Callable[[], bool] | None = None
        if from_process_start and (age_s := process_age_s(os.getpid())):
            # If torch was imported after ScaleGuard, all the time so far has to be counted as imports.
            since_imports_s = min(now - IMPORTS_ENDED_AT, age_s) if IMPORTS_ENDED_AT else 0.0
            self._add("unsampled_s", "setup_s", seconds=since_imports_s)
            self._add("imports_s", seconds=age_s - since_imports_s)
            self._add("blocked_imports_s", seconds=max(age_s - since_imports_s - _wanted_a_core_s(), 0))

    @property
    def is_over(self) -> bool:
        return self._warming_up is not None and not self._warming_up()

    def sample(self, frames: list[FrameType], position: Position, now: float) -> None:
        seconds, self._looked_at = now - self._looked_at, now
        stack = stack_of(frames)
        if self.is_over or position.in_debugger or not any(own for *_, own in stack):
            return  # The program does not run, as between the cells of a notebook.
        if position.compiling:
            self._add("warmup_compiling_s" if self._warming_up else "compiling_s", seconds=seconds)
        elif self._warming_up is None:
            if position.stage == RENDEZVOUS:
                self._add("rendezvous_s", seconds=seconds)
            elif position.importing:
                self._add("imports_s", seconds=seconds)
            else:
                self._add("setup_s", *["waiting_s"] * position.is_waiting, seconds=seconds)
        is_work = not (position.compiling or position.importing or position.is_waiting)
        if is_work and (stack in self._stacks or len(self._stacks) < MAX_STACKS):
            self._stacks[stack] += round(1000 * seconds)

    def run_begins(self, warming_up: Callable[[], bool]) -> None:
        now = time.monotonic()
        self._add("setup_s", seconds=max(now - self._looked_at, 0))
        self._looked_at, self._warming_up = now, warming_up

    def launch(self, cut_short: bool) -> Launch:
        stacks = tuple(
            StackSeconds(frames=tuple(map(as_record, stack)), seconds=ms / 1000)
            for stack, ms in Counter(self._stacks.copy()).most_common(MAX_SENT_STACKS)
            if ms >= 1000 * MIN_STACK_S
        )
        return Launch(
            **{part: ms / 1000 for part, ms in self._parts.copy().items()}, stacks=stacks, cut_short=cut_short
        )

    def _add(self, *parts: str, seconds: float) -> None:
        self._parts.update(dict.fromkeys(parts, round(1000 * seconds)))


def process_age_s(process: int) -> float | None:
    """Seconds since the process started, or None without /proc. Linux gives the start in ticks since boot."""
    try:
        status = Path(f"/proc/{'self' if process == os.getpid() else process}/stat").read_bytes()
    except OSError:
        return None
    ticks = int(status.rpartition(b")")[2].split()[19])
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0.0)


def _wanted_a_core_s() -> float:
    path = Path("/proc/thread-self/schedstat")
    return sum(map(int, path.read_bytes().split()[:2])) / 1e9 if path.exists() else time.thread_time()
