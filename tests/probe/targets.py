"""What the ranks of the probe's tests run. They are here so that other processes can import them."""

import os

import torch
import torch.distributed as dist

from scaleguard.errors import ScaleGuardError
from scaleguard.probe import run


def probe(rank, timeout=60):
    """The result, or the error."""
    try:
        return run.probe_links(timeout=timeout)
    except ScaleGuardError as error:
        return error


def probe_until_a_signal(rank, victim, number):
    """The victim gets the signal when it is about to measure its first link."""
    if rank == victim:
        run.measure_link = lambda *args, **kwargs: os.kill(os.getpid(), number)
    os.write(1, f"ended: {probe(rank, timeout=2)}\n".encode())


def probe_then_train(rank):
    """The probe before `init_process_group`, on the same port, and again inside the group."""
    torch.set_num_threads(2)
    random = torch.get_rng_state()
    before = probe(rank)
    dist.init_process_group("gloo")
    inside = probe(rank)
    total = torch.ones(1)
    dist.all_reduce(total)
    dist.destroy_process_group()  # while `total` lives: torch 2.4 can deadlock if gloo has to free it
    return before, inside, total.item(), torch.equal(random, torch.get_rng_state()), torch.get_num_threads()


def probe_with_a_slow_device(rank, slow):
    if rank == slow:
        once = torch.mm
        torch.mm = lambda *args, **kwargs: [once(*args, **kwargs) for _ in range(12)]
    return probe(rank)
