"""Marks places in a GPU's compute stream with CUDA events, and reads them without ever synchronising."""

import os
import time
from collections import deque
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ...jobs_errors import is_kernel_fault
from ...records.phases import CALLBACKS, DATA, OPTIMIZER, OTHER
from ..core.tape import PHASE_MASK, Entry

# These phases seldom launch kernels. One that is shorter than BRIEF_S is assumed to have launched none, and
# gets no event.
MOSTLY_ON_HOST, BRIEF_S = (DATA, OTHER, CALLBACKS, OPTIMIZER), 0.0003
# A device with this many unreached marks is taken to be stuck, and gets no more.
MAX_PENDING = 65_536


@dataclass(slots=True)
class Mark:
    """The end of an entry, on both clocks."""

    entry: Entry
    step: int
    event: Any  # None once it has been read
    host_s: float
    unreached_at_s: float  # the last time on the host's clock at which the device had not reached it
    device_s: float = 0.0  # since the first mark


class DeviceClock:
    """Times entries with CUDA events. `cuda` is the module `torch.cuda`, or a simulated device."""

    # While any thread captures a CUDA graph, even a query from another thread would spoil the capture.
    captures: ClassVar[set[int]] = set()

    def __init__(self, cuda: Any, index: int | None) -> None:
        self.reached: deque[Mark] = deque()  # for the background thread to take
        self.cuda, self.index, self._process = cuda, index, os.getpid()
        self._stream = cuda.current_stream(index)
        self._pending: deque[Mark] = deque()
        self._spare: list[Any] = []
        self._last_event: Any = None  # the latest one that has been read
        self._device_s = self._entry_began_s = 0.0
        self._step, self._launched = 0, False
        self._other_stream: Any = None

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which aborts if it frees what belongs to the device."""
        return self._process != os.getpid()

    def is_compute_stream(self, stream: Any) -> bool:
        return bool(stream == self._stream)

    def work_launched(self) -> None:
        """The open entry has launched work, however brief it is."""
        self._launched = True

    def mark_next_on(self, stream: Any) -> None:
        """End the open entry when `stream`, and not the compute stream, finishes its queued work."""
        self._other_stream = stream

    def next_step(self) -> None:
        # The stream that a step starts on is the compute stream. FSDP and prefetchers switch only inside it.
        self._step += 1
        if not self.is_capturing():
            self._stream = self.cuda.current_stream(self.index)

    def entry_ends(self, entry: Entry, now: float) -> None:
        brief, self._entry_began_s = now - self._entry_began_s < BRIEF_S, now
        if self._launched or not (brief and isinstance(entry, int) and entry & PHASE_MASK in MOSTLY_ON_HOST):
            self.mark(entry, now)

    def mark(self, entry: Entry, now: float) -> None:
        other, self._other_stream = self._other_stream, None
        # An event that is recorded during a capture would become part of the graph.
        if self.is_capturing():
            return
        self._poll(now)
        if len(self._pending) >= MAX_PENDING:
            raise RuntimeError(f"the GPU has not reached the last {MAX_PENDING} marks")
        event = self._spare.pop() if self._spare else self.cuda.Event(enable_timing=True)
        event.record(self._stream if other is None else other)
        self._pending.append(Mark(entry, self._step, event, now, now))
        self._launched = False

    def poll(self, now: float) -> None:
        """Read the marks that the device has reached."""
        if not self.is_capturing():
            self._poll(now)

    def is_capturing(self) -> bool:
        return bool(self.captures) or bool(self.cuda.is_current_stream_capturing())

    def _poll(self, now: float) -> None:
        pending = self._pending
        while pending:
            if not (event := pending[0].event).query():
                pending[0].unreached_at_s = now
                return
            if self._last_event is None:
                self._last_event = event
            elif (ms := self._last_event.elapsed_time(event)) >= 0:
                self._device_s += ms / 1000
                self._spare.append(self._last_event)
                self._last_event = event
            else:  # This mark is on another stream, and was reached before the previous mark.
                self._spare.append(event)
            mark = pending.popleft()
            mark.event, mark.device_s = None, self._device_s
            self.reached.append(mark)

    def catch_up(self, patience_s: float) -> None:
        """Poll until the device has reached every mark, for at most `patience_s`."""
        deadline = time.monotonic() + patience_s
        while self._pending and time.monotonic() < deadline:
            self.poll(self._pending[0].unreached_at_s)
            time.sleep(0.001 * bool(self._pending))

    def standing(self) -> tuple[Mark | None, bool]:
        """The first mark that the device has not reached, or else whether it has work left.

        Another thread may ask, once the training thread has stopped moving.
        """
        try:
            for mark in list(self._pending):
                if not self.captures and (event := mark.event) is not None and not event.query():
                    return mark, False
            return None, not self.captures and (stream := self._stream) is not None and not stream.query()
        except RuntimeError as error:
            if not is_kernel_fault(error):
                raise
            return None, False  # The training thread gets the same error from its next call.

    def close(self) -> None:
        """Destroy every event now, so that no child that is forked later does."""
        if self.is_inherited:
            return
        for mark in list(self._pending):
            mark.event = None
        self._pending.clear()
        self._spare, self._last_event, self._stream = [], None, None


def device_clock(device: torch.device) -> DeviceClock | None:
    return DeviceClock(torch.cuda, device.index) if device.type == "cuda" else None
