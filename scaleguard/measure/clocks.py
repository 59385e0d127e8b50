"""The two clocks. Both hand out marks on the training thread, and later say when each mark was reached."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Protocol


class Clock(Protocol):
    name: str
    lags: bool  # whether marks are reached only after the host has moved on
    mark: Callable[[], Any]

    def next_step(self) -> None: ...

    def read(self, marks: list[Any]) -> list[float] | None:
        """The marks in seconds, or None until all are reached. Each list starts with the last one's end."""


class HostClock:
    name = "host"
    lags = False

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.mark: Callable[[], Any] = now

    def next_step(self) -> None:
        pass

    def read(self, marks: list[float]) -> list[float]:
        return marks


class CudaClock:
    """Marks are events on the compute stream, so only stalls of that stream count. It never synchronises.

    `cuda` is the `torch.cuda` module, or a simulated device.
    """

    name = "cuda"
    lags = True

    def __init__(self, cuda: Any, device: int | None) -> None:
        self.mark: Callable[[], Any] = self._record
        self._cuda = cuda
        self._device = device
        self._stream = cuda.current_stream(device)
        self._pool: list[Any] = []
        self._last: Any = None
        self._now = 0.0

    def next_step(self) -> None:
        # Whichever stream a step starts on is the compute stream; FSDP and prefetchers switch only inside it.
        if not self._cuda.is_current_stream_capturing():
            self._stream = self._cuda.current_stream(self._device)

    def read(self, marks: list[Any]) -> list[float] | None:
        if self._cuda.is_current_stream_capturing() or not all(event.query() for event in reversed(marks)):
            return None
        times = [self._now]
        for start, end in pairwise(marks):
            if start is not end:
                self._now += max(start.elapsed_time(end), 0.0) / 1000
                self._pool.append(start)
            times.append(self._now)
        return times

    def _record(self) -> Any:
        # An event recorded during graph capture would become part of the graph.
        if not self._cuda.is_current_stream_capturing():
            self._last = self._pool.pop() if self._pool else self._cuda.Event(enable_timing=True)
            self._last.record(self._stream)
        return self._last
