"""Samples one thread's stack at random moments, from another thread.

A sample needs the GIL. Python code gives that up only after the switch interval of 5 ms, so a sampler arrives
late, and would miss the last 5 ms of each stretch of Python in favour of whatever blocks next. The sampler
therefore notes how long it has waited. A sample that came too late for its Python keeps its time without a
stack, and the diagnosis shares that time out among the stacks that were seen holding the GIL.
"""

import random
import sys
import time
from collections import Counter
from collections.abc import Callable

from ...records.stacks import RIVALS
from .frames import Stack

if sys.platform == "linux":
    import resource

# Samples start this close together, and their pause grows with the run's age up to the longest.
SHORTEST_PAUSE_S, LONGEST_PAUSE_S, AGE_PER_PAUSE = 0.01, 0.4, 100
# While no loss needs a name, the pause is this many times as long, up to the same limit. The first
# samples are always close together, since a diagnosis needs some.
CALM_FACTOR, FIRST_SAMPLES_S = 10, 0.3
# After a wait no longer than this, the thread is still about where it was.
NEGLIGIBLE_WAIT_S = 0.001
# If stretches of Python are too short to be sampled at all, the switch interval is shortened for a while (a
# "close look"). That needs MIN_MISSED missed samples and MIN_MISSED_SHARE of all samples, and lasts about a
# second in each minute.
MIN_MISSED, MIN_MISSED_SHARE = 5, 0.1
CLOSE_INTERVAL_S, CLOSE_SAMPLES, CLOSE_LOOK_EVERY_S = 0.0002, 100, 60.0
# Asking the kernel whether the thread runs costs as much as a sample, so it is asked only this often a stack.
MAX_STATES = 4
MAX_STACKS, MAX_RETRIES = 512, 2

# By phase and stack: the numbers of a `StackTime`, in its order.
Table = dict[tuple[int, Stack], list[float]]
Seen = tuple[tuple[int | None, int | None], Stack]
MS, SAMPLES, IN_PYTHON, INTERRUPTED, RUNNING, BLOCKED = range(6)


def add_to(table: Table, more: Table) -> None:
    for key, numbers in more.items():
        table[key] = [a + b for a, b in zip(table[key], numbers, strict=True)] if key in table else numbers


class StackSampler:
    def __init__(self, thread: int, native_thread: int, born: float) -> None:
        """The thread must be alive. `born` is the `time.monotonic()` from which the run's age counts."""
        self.table: Table = {}
        self.asked: Counter[tuple[int, Stack]] = Counter()  # The table's reader clears this now and then.
        self.born, self.is_calm = born, False
        self._clock = time.pthread_getcpuclockid(thread) if sys.platform == "linux" else None
        self._state_file = f"/proc/self/task/{native_thread}/stat"
        self._random = random.Random()
        self._due = self._pause_s = self._cpu_s = 0.0
        self._switches = self._retries = 0
        self._recent = [0, 0, 0]  # since the last close look: all samples, missed ones and interrupted ones
        self._close_samples, self._next_close_look = 0, 0.0
        self._usual_interval_s: float | None = None
        self._stopped = False

    def sample(self, look: Callable[[float], Seen]) -> float:
        """Take a sample, and return the pause until the next.

        `look(ago_s)` gives the thread's phases so long ago and now, where None is not sampled, and its stack.
        """
        late_s = time.monotonic() - self._due
        # The pause itself is one switch, and waiting for the GIL is another.
        waited = _switches() - self._switches > 1 if self._clock else late_s > NEGLIGIBLE_WAIT_S
        if late_s > NEGLIGIBLE_WAIT_S and not waited and self._due and self._retries < MAX_RETRIES:
            # This thread had no core, and may have got one only because the sampled thread has just blocked.
            self._retries += 1
            return self._sleep_for(self._random.uniform(0, SHORTEST_PAUSE_S))
        self._retries = 0
        if self._due and late_s >= 0:
            interrupted = waited and late_s >= sys.getswitchinterval()
            (phase_then, phase), stack = look(late_s * waited)
            missed = waited and not interrupted
            # Python code between short kernels releases the GIL quickly, so its stack is still valid.
            missed = missed and (late_s > NEGLIGIBLE_WAIT_S or self._is_running() is False)
            if (phase := phase_then if missed else phase) is not None:
                self._count(phase, () if missed else stack, late_s, waited, interrupted)
            if phase == RIVALS:  # A short interval would hide what that thread costs.
                self._close_samples, self._recent = 0, [0, 0, 0]
                self._end_close_look()
            else:
                self._consider_a_close_look(missed, interrupted)
        return self.next_pause_s()

    def stop(self) -> None:
        self._stopped = True
        self._end_close_look()

    def _count(self, phase: int, stack: Stack, late_s: float, waited: bool, interrupted: bool) -> None:
        if (numbers := self.table.get((phase, stack))) is None:
            if len(self.table) >= MAX_STACKS:
                return
            numbers = self.table[phase, stack] = [0.0] * 6
        # A process that was stopped is late too, but has not computed meanwhile.
        if waited and self._clock and phase != RIVALS:
            before, self._cpu_s = self._cpu_s, time.clock_gettime(self._clock)
            late_s = min(late_s, self._cpu_s - before)
        numbers[MS] += 1000 * (self._pause_s + late_s * waited)
        numbers[SAMPLES] += 1
        numbers[IN_PYTHON] += waited
        numbers[INTERRUPTED] += interrupted
        asks = not waited and self.asked[phase, stack] < MAX_STATES
        if asks and (is_running := self._is_running()) is not None:
            numbers[RUNNING if is_running else BLOCKED] += 1
            self.asked[phase, stack] += 1

    def _is_running(self) -> bool | None:
        try:
            with open(self._state_file, "rb", buffering=0) as file:
                return file.read(64).rpartition(b") ")[2].startswith(b"R")
        except OSError:
            return None

    def _consider_a_close_look(self, missed: bool, interrupted: bool) -> None:
        if self._close_samples:
            self._close_samples -= 1
            if not self._close_samples:
                self._end_close_look()
            return
        recent = self._recent
        recent[:] = recent[0] + 1, recent[1] + missed, recent[2] + interrupted
        unseen = recent[1] >= max(MIN_MISSED, MIN_MISSED_SHARE * recent[0], 2 * recent[2])
        if unseen and self._due >= self._next_close_look and not (self._stopped or self.is_calm):
            self._close_samples, self._next_close_look = CLOSE_SAMPLES, self._due + CLOSE_LOOK_EVERY_S
            self._usual_interval_s = sys.getswitchinterval()
            sys.setswitchinterval(CLOSE_INTERVAL_S)
        if self._close_samples or recent[0] >= CLOSE_SAMPLES:
            recent[:] = 0, 0, 0

    def _end_close_look(self) -> None:
        usual_s, self._usual_interval_s = self._usual_interval_s, None
        # Python keeps the interval in whole microseconds, and the program may have set its own meanwhile.
        if usual_s is not None and abs(sys.getswitchinterval() - CLOSE_INTERVAL_S) < 2e-6:
            sys.setswitchinterval(usual_s + 1e-7)

    def next_pause_s(self) -> float:
        now = time.monotonic()
        by_age_s = max((now - self.born) / AGE_PER_PAUSE, SHORTEST_PAUSE_S)
        is_sparse = self.is_calm and now - self.born > FIRST_SAMPLES_S
        by_age_s = min(by_age_s * (CALM_FACTOR if is_sparse else 1), LONGEST_PAUSE_S)
        self._pause_s = SHORTEST_PAUSE_S if self._close_samples else by_age_s
        # A fixed pause could lock on to the same moment of every step.
        return self._sleep_for(self._pause_s * self._random.uniform(0.1, 1.9))

    def _sleep_for(self, pause_s: float) -> float:
        self._due, self._switches = time.monotonic() + pause_s, _switches()
        return pause_s


def _switches() -> int:
    """How often this thread has given up its core."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else 0
