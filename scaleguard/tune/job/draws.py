"""Makes a trial's random numbers repeat, so that two trials can be compared value by value.

Each process is seeded as it imports torch. In a checked trial, a batch's draws also depend on that batch
alone, and not on the process that prepares it. So if a batch differs with workers, random draws are not the
reason.
"""

import contextlib
import multiprocessing
import os
import pickle
import random
import socket
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ...measure.core.passive import is_a
from ..notes import DRAWS, REPEATS_DRAWS
from .datasets import stored_in

KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def seed_process() -> None:
    """Seeds the global generators, differently on each rank. A script's own seed overrides this."""
    ranks = sorted(item for item in os.environ.items() if item[0].endswith(("RANK", "PROCID")))
    seed = checksum((ranks, multiprocessing.current_process().name))
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def global_generators() -> list[Any]:
    return [vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator]


def generators_in(*roots: Any) -> list[Any]:
    found = (one for one in stored_in(*roots) if is_a(one, *KINDS) and not is_a(one, random.SystemRandom))
    return list({id(one): one for one in found}.values())


@contextlib.contextmanager
def pinned(generators: list[Any], key: int) -> Iterator[None]:
    """Inside, what the generators give depends on `key` alone. Afterwards they are as they were before."""
    states = list(map(_state, generators))
    for at, generator in enumerate(generators):
        _seed(generator, (key + at) % 2**32)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _restore(generator, state)


class DrawWatch:
    """Finds out whether loading draws at all, and whether workers would draw the same numbers unpinned."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._drawn: set[tuple[int, int]] = set()  # a process's id, and a generator's

    def workers_start(self, generators: list[Any]) -> None:
        """Notes the generators' states as workers start.

        A worker draws from a copy, so the next starts the same.
        """
        for generator in generators:
            self._state_file(os.getpid(), _digest(generator)).touch()

    @contextlib.contextmanager
    def pinned(self, generators: list[Any], key: int) -> Iterator[None]:
        unseen = [one for one in generators if (os.getpid(), id(one)) not in self._drawn]
        with pinned(generators, key):
            before = list(map(_digest, unseen))
            yield
            drawn = [one for one, digest in zip(unseen, before, strict=True) if _digest(one) != digest]
        for generator in drawn:
            self._drawn.add((os.getpid(), id(generator)))
            (self._folder / DRAWS).touch()
            if get_worker_info():
                try:
                    self._state_file(os.getppid(), _digest(generator)).touch(exist_ok=False)
                except FileExistsError:
                    (self._folder / REPEATS_DRAWS).touch()

    def _state_file(self, rank_process: int, digest: int) -> Path:
        return self._folder / f"state-{checksum((socket.gethostname(), rank_process))}-{digest}"


def _state(generator: Any) -> Any:
    if is_a(generator, random.Random):
        return generator.getstate()
    if is_a(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if is_a(generator, torch.Generator) else generator.get_state(legacy=False)


def _restore(generator: Any, state: Any) -> None:
    if is_a(generator, random.Random):
        generator.setstate(state)
    elif is_a(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if is_a(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif is_a(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def _digest(generator: Any) -> int:
    state = _state(generator)
    return zlib.crc32(state.numpy().tobytes() if is_a(state, torch.Tensor) else pickle.dumps(state))
