"""Rank 0 among thousands of simulated ranks, through the real senders, a real TCPStore and the real
coordinator.

The senders live in another process. Time is moved on by one tick for each exchange, so nothing sleeps.
"""

import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import msgspec
import numpy as np
import torch.distributed as dist
from msgspec.structs import replace

from scaleguard.background import threads
from scaleguard.exchange.sender import Sender
from scaleguard.live import pace
from scaleguard.live.channel import Channel
from scaleguard.live.coordinator import Coordinator
from scaleguard.live.faults import Faults
from scaleguard.live.options import Options
from scaleguard.measure.stacks.profiler import LARGE_JOB_SEND_S, MAX_PERIODS, MAX_STACKS_A_PERIOD
from scaleguard.records.meta import RunMeta
from scaleguard.records.packet import Status
from scaleguard.records.stacks import Frame, Period, Profile, StackTime
from tests.benchmarks.overhead.mesh_job import MeshJob
from tests.support.simulated import Job

STEPS_PER_S, TICKS, SETTLING_TICKS = 10, 30, 5
READINGS = (
    "cpu_s",
    "cores_busy_s",
    "cores_stolen_s",
    "background_cpu_s",
    "compilations",
    "sent_bytes.eth0",
    "worker_cpu_s",
    "worker_samples",
    "memory_bytes",
)
# This is as large as a rank's profile gets.
PROFILE = msgspec.msgpack.encode(
    Profile(
        frames=tuple(
            Frame(function=f"layer_{n}", file="/home/user/project/model.py", line=n) for n in range(40)
        ),
        periods=tuple(
            Period(
                1 + 10 * period,
                10,
                tuple(
                    StackTime(n % 5, (0, 1, 2 + n), 9.0, 5, 0, 0, 4, 0) for n in range(MAX_STACKS_A_PERIOD)
                ),
            )
            for period in range(MAX_PERIODS)
        ),
    )
)
STEPS_PER_TICK = round(STEPS_PER_S * pace.MAX_TICK_S)


def other_ranks(pipe, port, kind, world_size):
    store = dist.TCPStore("127.0.0.1", port)
    job = kind(world_size, TICKS * STEPS_PER_TICK, ranks_per_host=8).add("backward", 20, ranks=[5])
    senders, facts = [Sender(rank) for rank in range(world_size)], job.meta.ranks
    for tick, exchange in enumerate(job.packets(STEPS_PER_TICK)):
        for rank, packet in reversed(exchange):
            readings = dict.fromkeys(READINGS, 1.0) | {"seconds": 2.0 * tick, "step": tick * STEPS_PER_TICK}
            sends_readings = tick % max(pace.reading_pause_s(world_size) // pace.MAX_TICK_S, 1) == 0
            sends_profile = (tick + rank) % (LARGE_JOB_SEND_S // pace.MAX_TICK_S) == 0
            extras = {"profile": PROFILE if sends_profile else None}
            extras |= {
                "readings": readings if sends_readings else None,
                "facts": None if tick else facts[rank],
            }
            packet = replace(packet, status=Status(step=tick * STEPS_PER_TICK, limit_s=120), **extras)
            if rank:
                senders[rank].add(packet)
                senders[rank].send(store)
        pipe.send(packet)
        pipe.recv()


def cpu_clocks():
    every = [*threading.enumerate(), *threads.running.copy().values()]
    return [time.pthread_getcpuclockid(t.ident) for t in every if "stalls" not in t.name]


def longest_stalls(running, stalls):
    """With a tiny switch interval, this thread is late while one call holds the GIL, or it has no core.

    Each stall is the lateness, the part of it in which another Python thread computed, and the part in which
    this one was not waiting for a core.
    """
    schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def queued_s():
        return int(os.pread(schedstat, 64, 0).split()[1]) / 1e9

    while running.wait():
        clocks, queued = cpu_clocks(), queued_s()
        began, used = time.perf_counter(), sum(map(time.clock_gettime, clocks))
        time.sleep(0.0005)
        if running.is_set():
            late = time.perf_counter() - began - 0.0005
            computed = min(late, sum(map(time.clock_gettime, clocks)) - used)
            stalls.append((late, computed, min(computed, late - (queued_s() - queued))))


def measure(kind, world_size, stalls=None):
    """The share of a core that rank 0's Python threads take, and that its whole process does."""
    server = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    context = multiprocessing.get_context("forkserver")
    pipe, theirs = context.Pipe()
    child = context.Process(target=other_ranks, args=(theirs, server.port, kind, world_size), daemon=True)
    child.start()
    running = threading.Event()
    if stalls is not None:
        threading.Thread(target=longest_stalls, args=(running, stalls), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        faults, options = Faults(), Options(output_dir=Path(folder))
        coordinator = Coordinator(
            f"run-{world_size}",
            RunMeta(world_size=world_size),
            options,
            Channel(server, 0, faults),
            [],
            faults,
        )
        clocks = cpu_clocks()
        for tick in range(TICKS):
            if tick == SETTLING_TICKS:
                before = np.array([sum(map(time.clock_gettime, clocks)), time.process_time()])
            own = pipe.recv()
            if tick >= SETTLING_TICKS:
                running.set()
            coordinator.tick(own, tick * pace.MAX_TICK_S, 3600 * (tick >= SETTLING_TICKS))
            coordinator.publisher.folder.flush(30)
            running.clear()
            pipe.send(None)
        used = np.array([sum(map(time.clock_gettime, clocks)), time.process_time()]) - before
        coordinator.tick(replace(own, steps=b"", calls=b""), 10 * TICKS * pace.MAX_TICK_S, 3600)
        report = coordinator.publisher.report
        coordinator.close(time.monotonic() + 30, failed=False)
    child.join()
    assert report.findings[0].ranks == [5], report.verdict
    assert report.ranks[-1].steps > TICKS * STEPS_PER_TICK / 2
    return used / ((TICKS - SETTLING_TICKS) * pace.MAX_TICK_S)


def main():
    logging.getLogger("scaleguard").setLevel(logging.ERROR)
    for kind, name in ((Job, "data-parallel"), (MeshJob, "in a 3-D mesh")):
        for world_size in (512, 1024, 2048, 4096):
            ours, whole = measure(kind, world_size)
            print(
                f"{world_size:5} ranks, {name}: {ours:.2%} of a core; {whole:.2%} with the store's server, "
                f"or {1e6 * whole / world_size:.0f} us a rank and second",
                flush=True,
            )
    interval, stalls = sys.getswitchinterval(), []
    sys.setswitchinterval(1e-4)
    measure(Job, 1024, stalls)
    sys.setswitchinterval(interval)
    kinds = "in all", "while a thread computed", "and without waits for a core"
    for what, times in zip(kinds, zip(*stalls, strict=True), strict=True):
        longest = ", ".join(f"{1000 * stall:.1f}" for stall in sorted(times)[:-4:-1])
        print(f" 1024 ranks: the longest of {len(times)} waits for the GIL, {what}: {longest} ms")
