"""What the sinks cost rank 0 over ten minutes of a simulated run.

    python -m tests.benchmarks.sinks [TensorBoard|ClearML [RANKS]]

Updates come as fast as they can be made, with the clock moved on by 2 s for each. ClearML talks to a mock
server in another process, and uploads from its own process, as it does by default.
"""

import gc
import multiprocessing
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil

import scaleguard.present.terminal  # noqa: F401 (a live run has it already)
from tests.support.clearml_server import clearml_env, clearml_server, start_task
from tests.support.simulated import Job
from tests.support.updates import updates

RUN_S, UPDATE_S = 600, 2


class Stalls(threading.Thread):
    """With a tiny switch interval, this thread is late only while one call holds the GIL."""

    def __init__(self):
        super().__init__(daemon=True)
        self.watching, self.longest_s = threading.Event(), 0.0
        sys.setswitchinterval(1e-4)

    def run(self):
        sink_clock = time.pthread_getcpuclockid(threading.main_thread().ident)
        while self.watching.wait():
            began, began_cpu = time.perf_counter(), time.clock_gettime(sink_clock)
            time.sleep(5e-4)
            if self.watching.is_set():
                late_s = min(time.perf_counter() - began - 5e-4, time.clock_gettime(sink_clock) - began_cpu)
                self.longest_s = max(self.longest_s, late_s)


def cpu_s(process):
    """Of this process and of ClearML's."""
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in process.children())


def measure(tracker, world_size, watch_stalls, server):
    with tempfile.TemporaryDirectory() as scratch:
        task = (
            start_task(clearml_env(Path(scratch) / "home", server, quick=False))
            if tracker == "ClearML"
            else None
        )
        steps = RUN_S // UPDATE_S // (5 if watch_stalls else 1)
        job = Job(world_size, steps, ranks_per_host=8, comm_ms=5).add("backward", 40, ranks=[1])
        process, stalls, log = psutil.Process(), Stalls(), None
        if watch_stalls:
            gc.disable()  # a full collection stops whichever thread happens to start it
            stalls.start()
        else:
            sys.setswitchinterval(5e-3)
        own_s = grown = 0.0
        others_before_s = cpu_s(process) - time.thread_time()
        for index, update in enumerate(updates(job, Path(scratch), every=1)):
            memory, began_cpu, began = process.memory_info().rss, time.thread_time(), time.perf_counter()
            if log is None:
                if task:
                    from scaleguard.integrations.clearml.log import TaskLog

                    log = TaskLog(task)
                else:
                    from scaleguard.integrations.tensorboard.log import RunLog

                    log = RunLog(f"{scratch}/logs", update)
                start_s, began_cpu = time.thread_time() - began_cpu, time.thread_time()
            stalls.watching.set()
            log.write(update, index * UPDATE_S)
            stalls.watching.clear()
            last_s = time.perf_counter() - began
            own_s += time.thread_time() - began_cpu
            grown += process.memory_info().rss - memory
        if task:
            task.flush(wait_for_uploads=True)
        others_s = cpu_s(process) - time.thread_time() - others_before_s
        if task:
            task.close()
    return start_s, own_s, others_s, grown, last_s, stalls.longest_s


def main():
    rows = []
    for tracker in sys.argv[1:2] or ("TensorBoard", "ClearML"):
        for world_size in map(int, sys.argv[2:] or (2, 1024)):
            results = []
            for watch_stalls in (False, True):  # watching costs CPU itself
                with (
                    clearml_server() as server,
                    ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
                ):
                    address = SimpleNamespace(url=server.url)
                    results.append(pool.submit(measure, tracker, world_size, watch_stalls, address).result())
            start_s, own_s, others_s, grown, last_s, _ = results[0]
            rows.append(
                f"| {tracker} | {world_size:,} | {1000 * start_s:.0f} ms "
                f"| {(own_s + others_s) / RUN_S:.3%} | "
                f"{1000 * results[1][-1]:.1f} ms | {grown / 1e6:.0f} MB | {1000 * last_s:.0f} ms |"
            )
    print("| Sink | Ranks | Start, once | Share of one core | Longest GIL hold | Memory | Last update |")
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
