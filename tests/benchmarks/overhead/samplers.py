"""The CPU time that each sampler takes in a real job, at the pace of a run that is no longer young."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from scaleguard.live.pace import MAX_TICK_S
from scaleguard.measure.samplers import sampling
from scaleguard.measure.stacks.profiler import Profiler
from tests.support.hosts import why_no_hosts
from tests.support.jobs import Job, run_job, train


def timing_the_samplers(rank, job, output_dir):
    costs = {}

    def timed(kind, read):
        def method(sampler):
            began = time.thread_time()
            readings = read(sampler)
            costs.setdefault((kind.__name__, kind.interval_s), []).append(time.thread_time() - began)
            return readings

        return method

    for kind in sampling.all_samplers():
        kind.read = timed(kind, kind.read)
    sample, ends = Profiler.sample, []

    def at_its_lasting_pace(profiler):
        profiler.sampler.born = -1e6
        pause_s = sample(profiler)
        ends.append((time.thread_time(), time.monotonic()))
        return pause_s

    Profiler.sample = at_its_lasting_pace
    train(rank, job, output_dir)
    # The thread's whole time counts, with its falling asleep and waking up.
    cost_s, pause_s = (np.array(ends[-1]) - ends[len(ends) // 4]) / (len(ends) - 1 - len(ends) // 4)
    return costs, cost_s, pause_s


def main():
    job = Job("plain", steps=300, workers=4, gradient_bytes=400_000, rates=None if why_no_hosts() else {})
    with tempfile.TemporaryDirectory() as folder:
        costs, cost_s, pause_s = run_job(job, Path(folder), timing_the_samplers).ranks[1]
    total = cost_s / pause_s
    print(f"{'Stacks':10} {1e6 * cost_s:5.0f} us every {pause_s:4.2f} s: {total:.3%} of a core")
    for (name, interval_s), seconds in costs.items():
        cost_s = statistics.median(seconds)
        pause_s = max(interval_s, sampling.PAUSE_FACTOR * cost_s) if interval_s else MAX_TICK_S
        total += cost_s / pause_s
        print(f"{name:10} {1e6 * cost_s:5.0f} us every {pause_s:4.1f} s: {cost_s / pause_s:.3%} of a core")
    print(f"Together: {total:.3%}")


if __name__ == "__main__":
    main()
