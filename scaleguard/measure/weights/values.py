"""Copies a few values from each of some tensors. It never waits for a device."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from ...records.phases import OTHER
from ...records.steps import Array
from ..core.memory import memory_of
from ..gpu.clock import DeviceClock

T = TypeVar("T")

VALUES, MAX_TENSORS = 32, 128
# At most this many readings wait for a GPU that lags behind its host. Further ones are skipped.
MAX_WAITING = 8
# NumPy has no bfloat16, which is the upper half of a float32.
_TYPES = {torch.float16: "f2", torch.bfloat16: "u2", torch.float32: "f4", torch.float64: "f8"}


def _spread(size: int) -> tuple[int, int]:
    """How many values are read, and how far apart. An odd distance does not stay in one column."""
    stride = size // VALUES | 1
    return min(VALUES, -(-size // stride)), stride


class Values(Generic[T]):
    """Copies values from tensors without waiting.

    Its methods run on the training thread, inside `unobserved`.
    """

    def __init__(self, device: torch.device, clock: DeviceClock | None) -> None:
        """`clock` must not be shared, since reading its marks removes them."""
        self._device, self._clock = device, clock
        self._waiting: deque[tuple[T, list[Array]]] = deque()
        self._buffer: Any = None
        self._copies = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def can_read(self, tensor: Any) -> bool:
        if tensor is None or tensor.dtype not in _TYPES:
            return False
        # A library that shards the weights frees their memory between uses.
        if tensor.untyped_storage().nbytes() < tensor.nbytes:
            return False
        if not self._clock:
            return bool(tensor.is_cpu)
        is_there = tensor.device.type == self._device.type and tensor.device.index in (
            None,
            self._clock.index,
        )
        layouts = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
        return is_there and any(tensor.is_contiguous(memory_format=layout) for layout in layouts)

    def sum_of(self, tensor: Any) -> Any:
        """One value that depends on all of the tensor's."""
        is_capturing = self._clock and self._clock.is_capturing()
        return tensor if is_capturing else tensor.detach().sum(dtype=torch.float32)

    def ask(self, tensors: list[Any], note: T) -> None:
        """Requests values of `tensors`. `arrived` later yields them together with `note`."""
        if not self._clock:
            self._waiting.append((note, list(map(_from_memory, tensors))))
        elif tensors and len(self._waiting) < MAX_WAITING and not self._clock.is_capturing():
            self._waiting.append((note, self._from_device(self._clock, tensors)))

    def arrived(self) -> Iterator[tuple[T, list[Array]]]:
        if self._clock and self._waiting:
            self._clock.poll(time.perf_counter())
        while self._waiting and (not self._clock or self._clock.reached):
            if self._clock:
                self._clock.reached.popleft()
            yield self._waiting.popleft()

    def close(self) -> None:
        if not (self._clock and self._clock.is_inherited):
            self._waiting.clear()
            self._buffer = None
            if self._clock:
                self._clock.close()

    def _from_device(self, clock: DeviceClock, tensors: list[Any]) -> list[Array]:
        """Starts an asynchronous copy.

        The arrays are valid only once the device reaches the mark after it.
        """
        if self._buffer is None:
            size, is_pinned = (MAX_WAITING, MAX_TENSORS * VALUES), self._device.type == "cuda"
            with torch.inference_mode(False):
                self._buffer = torch.empty(size, dtype=torch.float32, device="cpu", pin_memory=is_pinned)
        spreads = [_spread(tensor.numel()) for tensor in tensors]
        ends = np.cumsum([count for count, _ in spreads])
        place = self._buffer[self._copies % MAX_WAITING, : int(ends[-1])]
        self._copies += 1
        with torch.no_grad():
            views = [
                one.as_strided((n,), (stride,)) for one, (n, stride) in zip(tensors, spreads, strict=True)
            ]
            place.copy_(torch.cat([view.float() for view in views]), non_blocking=True)
        clock.next_step()
        clock.mark(OTHER, time.perf_counter())
        return np.split(place.numpy(), ends[:-1])


def _from_memory(tensor: Any) -> Array:
    memory = memory_of(tensor)
    assert memory is not None
    count, stride = _spread(memory.size)
    values: Array = memory.flat[: count * stride : stride].view(_TYPES[tensor.dtype])
    return (values.astype("u4") << 16).view("f4") if tensor.dtype == torch.bfloat16 else values
