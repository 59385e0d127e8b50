"""What a rank reads every few seconds.

Each file here defines one sampler, and is discovered automatically.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from ...records.facts import Device
from ..facts.machine import ROOT
from ..gpu.allocator import AllocatorReading


@dataclass(frozen=True)
class Sampled:
    """The rank that a sampler reads."""

    thread: int  # the training thread's native id
    device: Device = field(default_factory=Device)
    allocator: Callable[[], AllocatorReading | None] = lambda: None  # as the training thread last saw it
    root: Path = ROOT  # Tests put another folder in the place of /.


class Sampler(ABC):
    """Reads some numbers off the training thread, from the end of warm-up on. Each becomes a time series."""

    interval_s: ClassVar[float] = 5.0  # A young run is read more often, and a costly sampler less often.
    cumulative: ClassVar[bool] = True  # whether its numbers only grow, and so count from their first reading
    # the numbers of a cumulative sampler that are current values instead
    levels: ClassVar[tuple[str, ...]] = ()

    def __init__(self, rank: Sampled) -> None:
        self.rank = rank
        self.counters: dict[str, Any] = {}  # what `read` has found besides numbers, as fields of `Counters`

    @abstractmethod
    def read(self) -> dict[str, float]:
        """The numbers now, by name. One that cannot be read is left out."""
