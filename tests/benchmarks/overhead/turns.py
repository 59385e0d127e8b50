"""Lets long-running jobs take short turns on the machine, by stopping all but one.

Each job stays one run, so start-up is left out and its background threads work as in a long run. They are
stopped with it, so their work falls within its own turns. Their timers go on meanwhile, so they wake more
often per step than they would alone: the figures err on the high side.
"""

import contextlib
import os
import signal
import time

import numpy as np

TURN_S = 0.1
MAX_STEPS = 4_000_000


class StepLog:
    """The times at which a job's steps end, in a file that the benchmark reads."""

    def __init__(self, path):
        self._times = memoryview(np.memmap(path, np.float64, "w+", shape=MAX_STEPS))
        self._count = 0

    def note(self):
        self._times[self._count] = time.monotonic()
        self._count += 1


def steps_in(path):
    times = np.fromfile(path, np.float64) if os.path.exists(path) else np.zeros(0)
    return times[times > 0]


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


def take_turns(jobs, seconds, block_s):
    """`jobs` maps a name to its processes and StepLog path. Returns each one's seconds a step, by block."""
    for processes, _ in jobs.values():
        signal_all(processes, signal.SIGSTOP)
    turns = {name: [] for name in jobs}
    order = list(jobs)
    rounds = max(round(block_s / TURN_S), 1)
    blocks = round(seconds / (rounds * TURN_S * len(jobs)))
    try:
        for _ in range(blocks * rounds):
            order = order[1:] + order[:1] if len(order) > 2 else order
            for name in order:
                began = time.monotonic()
                signal_all(jobs[name][0], signal.SIGCONT)
                time.sleep(TURN_S)
                signal_all(jobs[name][0], signal.SIGSTOP)
                turns[name].append((began, time.monotonic()))
    finally:
        for processes, _ in jobs.values():
            signal_all(processes, signal.SIGCONT)
    return {name: _step_s(np.array(turns[name]), steps_in(path), rounds) for name, (_, path) in jobs.items()}


def _step_s(turns, ends, rounds):
    # A clock that runs only during the job's turns, and the steps done by each reading of it.
    ran = np.r_[0, np.cumsum(turns[:, 1] - turns[:, 0])]
    ends = ends[(ends >= turns[0, 0]) & (ends <= turns[-1, 1])]
    own_time = np.interp(ends, turns.ravel(), np.repeat(ran, 2)[1:-1])
    edges = np.clip(ran[::rounds], own_time[0], own_time[-1])
    return np.diff(edges) / np.diff(np.interp(edges, own_time, np.arange(len(own_time))))
