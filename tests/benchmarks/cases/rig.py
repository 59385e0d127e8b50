"""What the cases share: ranks on this machine, or on hosts made of network namespaces. Linux only."""

import logging
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch
import torch.distributed as dist

from scaleguard import Report, read_report
from scaleguard.cli import app
from tests.support.hosts import Host, namespace_hosts, why_no_hosts
from tests.support.ranks import free_port

TIMEOUT_S = 300
RUNS = Path("scaleguard_logs", Path(sys.argv[0]).stem)


def cluster(count: int, rates: float | dict[int, float]) -> AbstractContextManager[list[Host]]:
    """Hosts named node0, node1, ... behind links of `rates` bit/s."""
    if why := why_no_hosts():
        sys.exit(why)
    return namespace_hosts(count, rates)


def launch(title: str, function: Callable[[], object], ranks: int | Sequence[Host]) -> None:
    """Run `function` in a process group: of so many ranks on this machine, or of one on each host."""
    print(f"\n=== {title} ===", flush=True)
    hosts = [None] * ranks if isinstance(ranks, int) else list(ranks)
    arguments = [(function, rank, hosts, port) for port in [free_port()] for rank in range(len(hosts))]
    processes = [multiprocessing.get_context("fork").Process(target=_rank, args=each) for each in arguments]
    for process in processes:
        process.start()
    try:
        deadline = time.monotonic() + TIMEOUT_S
        while None in (codes := [process.exitcode for process in processes]) and not any(codes):
            if time.monotonic() > deadline:
                sys.exit(f"the ranks did not finish within {TIMEOUT_S} s")
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
    if any(codes):
        sys.exit(f"the ranks ended with {codes}")


def train(title: str, function: Callable[[], object], ranks: int | Sequence[Host]) -> Report:
    """`launch` a function that trains under ScaleGuard, and return its report."""
    launch(title, function, ranks)
    return read_report(RUNS)


def scaleguard(*arguments: object) -> None:
    """Run the command of that name."""
    words = list(map(str, arguments))
    if not int(os.environ.get("RANK", 0)):
        print(f"\n$ scaleguard {' '.join(words)}", flush=True)
    app(words, standalone_mode=False)
    sys.stdout.flush()


def gain(what: str, before: Report, after: Report) -> None:
    speeds = before.samples_per_s, after.samples_per_s
    print(f"Gain from {what}: {speeds[0]:,.0f} to {speeds[1]:,.0f} samples/s, {speeds[1] / speeds[0]:.2f}x")


def _rank(function: Callable[[], object], rank: int, hosts: list[Host | None], port: int) -> None:
    if host := hosts[rank]:
        host.enter()
    # The runs of a case are meant to differ, so none is judged against an earlier one.
    os.environ.update(SCALEGUARD_IGNORE="slower-than-before", SCALEGUARD_SINKS="none")
    os.environ["SCALEGUARD_OUTPUT_DIR"] = str(RUNS)
    logging.getLogger("ignite").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if len(hosts) > 1:
        address = hosts[0].address if hosts[0] else "127.0.0.1"
        os.environ.update(
            MASTER_ADDR=address, MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE=str(len(hosts))
        )
        dist.init_process_group("gloo")
    function()
    if dist.is_initialized():
        dist.destroy_process_group()
