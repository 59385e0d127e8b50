"""Functions of a user's that waste time, each in its own way. `Guilty(name, ms)` is a `Delay`'s action."""

import threading
import time
from dataclasses import dataclass

import torch


def rebuild_mask(until):
    while time.perf_counter() < until:
        sum(i * i for i in range(2000))


def sort_labels(until):
    """Holds the GIL in native code."""
    while time.perf_counter() < until:
        sorted(range(200_000), reverse=True)


def update_average(until):
    """Goes back and forth between Python and small kernels."""
    weight = torch.ones(8)
    while time.perf_counter() < until:
        weight.mul_(0.9).add_(0.1)


def multiply_matrices(until):
    square = torch.eye(384)
    while time.perf_counter() < until:
        square @ square


def query_database(until):
    time.sleep(max(until - time.perf_counter(), 0))


def wait_for_lock(until):
    """Blocks inside the standard library."""
    threading.Event().wait(until - time.perf_counter())


COMPUTING = ("rebuild_mask", "sort_labels", "update_average", "multiply_matrices")
BLOCKING = ("query_database", "wait_for_lock")


@dataclass(frozen=True)
class Guilty:
    name: str
    ms: float

    def __call__(self):
        globals()[self.name](time.perf_counter() + self.ms / 1000)
