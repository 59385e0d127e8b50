"""Takes checksums of the random generators, to see whether the ranks' steps draw the same numbers."""

import random
import zlib
from typing import Any

import numpy as np
import torch

from ..core.instrument import Instrument, Rank
from ..core.memory import memory_of
from ..core.passive import unobserved
from ..gpu.clock import DeviceClock

# Under `scaleguard run`, the first step is seen only from its backward pass on.
STEPS = range(2, 6)


def _checksum(generator: torch.Generator) -> int:
    with unobserved():
        state = generator.get_state()
    memory = memory_of(state)
    return 0 if memory is None else zlib.crc32(memory.tobytes())


def loaders_generators() -> int:
    """A number that changes whenever the global generators of torch, NumPy or Python are drawn from."""
    numpy_state: Any = np.random.get_state()
    return hash(
        (_checksum(torch.default_generator), random.getstate(), bytes(numpy_state[1]), numpy_state[2])
    )


class Draws(Instrument):
    """Takes checksums of torch's generators only. Ranks often share NumPy's or Python's draws on purpose."""

    def __init__(self, rank: Rank, clock: DeviceClock | None) -> None:
        super().__init__(rank)
        self.checksums: tuple[int, ...] = ()
        self._clock = clock
        self._before: tuple[int, ...] = ()

    def step_begins(self, batch: Any) -> None:
        self._before = self._states() if self.recorder.steps in STEPS else ()

    def backward_begins(self, tensors: Any) -> None:
        if before := self._before:
            self._before = ()
            if changed := tuple(
                now for now, then in zip(self._states(), before, strict=False) if now != then
            ):
                self.checksums += (hash(changed) & 0xFFFFFFFF,)

    def _states(self) -> tuple[int, ...]:
        """Checksums of the CPU's and the GPU's generator.

        The GPU's state is on the host, so nothing waits.
        """
        generators, clock = [torch.default_generator], self._clock
        if clock and clock.is_capturing():
            return ()
        if clock and torch.cuda.is_initialized():
            index = torch.cuda.current_device() if clock.index is None else clock.index
            generators.append(torch.cuda.default_generators[index])
        return tuple(map(_checksum, generators))
