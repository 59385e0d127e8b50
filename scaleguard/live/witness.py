"""Records at once in the run folder when a rank on rank 0's machine exits or dies.

A launcher ends the other ranks within a moment, so there is no time to report that through the store.
"""

import contextlib
import math
import os
import select
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from ..background import Worker
from ..records.launch import DIED, Ending
from ..storage.presence import add_note, arrival, read_notes
from . import pace
from .faults import Faults

# A rank that has not seen rank 0's folder by this age does not share it.
SEARCH_S = 60.0


class Witness:
    def __init__(
        self, rank: int, folder: Callable[[], Path | None], step: Callable[[], int], faults: Faults
    ) -> None:
        """`folder` gives rank 0's run folder, once that is known."""
        self._own, self._folder, self._step = arrival(rank), folder, step
        self.endings: tuple[Ending, ...] = ()  # those that the ranks have noted so far
        self._seen: Path | None = None
        self._known = {rank}
        self._watched: dict[int, int] = {}  # ranks, by a descriptor of their process
        self._began = time.monotonic()
        self._woken, self._wake = os.pipe()
        self._events = select.poll()
        self._events.register(self._woken, select.POLLIN)
        self._leaving: deque[Ending] = deque()  # one for each byte in the pipe
        self._is_closed = False
        self._worker = Worker(
            "witness", lambda error: faults.warn("cannot watch its peers", error), holds_locks=False
        )
        self._worker.repeat(self._look)

    def note_ending(self, how: str) -> None:
        """Queue this rank's ending for the background thread to write. `how` is "" if it has finished."""
        self._leaving.append(Ending(how=how, ranks=(self._own.rank,), step=max(self._step(), 1)))
        os.write(self._wake, b".")

    def close(self, deadline: float) -> None:
        """Record that this rank has finished, and stop the thread. A second call does nothing."""
        if not self._is_closed:
            self._is_closed = True
            self._worker.repeat(None)
            self.note_ending("")
            self._worker.submit(self._close)
            self._worker.close(deadline)

    def _look(self) -> float:
        age_s = time.monotonic() - self._began
        if (folder := self._folder()) and (self._seen or age_s < SEARCH_S):
            self._meet(folder)
        self._take_notes(pace.tick_s(age_s, hang_timeout_s=math.inf))
        return 0.0

    def _meet(self, folder: Path) -> None:
        notes = read_notes(folder)
        if not (notes and self._own.space and any(one.space == self._own.space for one in notes.arrivals)):
            return
        self._seen, self.endings = folder, notes.endings
        if not any(one.rank == self._own.rank for one in notes.arrivals):
            add_note(folder, self._own)
        for peer in notes.arrivals:
            if peer.rank not in self._known:
                self._known.add(peer.rank)
                with contextlib.suppress(OSError, AttributeError):  # It needs Linux 5.3.
                    self._watched[process := os.pidfd_open(peer.process)] = peer.rank
                    self._events.register(process, select.POLLIN)

    def _take_notes(self, wait_s: float) -> None:
        """Wait up to `wait_s`, and then record the peers that have exited and this rank's own ending.

        Every exit of a peer is recorded as a death. That is harmless for one that left in order, since it has
        recorded its ending before, and readers take a rank's first note.
        """
        ready = [descriptor for descriptor, _ in self._events.poll(1000 * wait_s)]
        if (ended := [process for process in ready if process in self._watched]) and self._seen:
            ranks = tuple(self._watched.pop(process) for process in ended)
            add_note(self._seen, Ending(how=DIED, ranks=ranks, step=self._step()))
            for process in ended:
                self._events.unregister(process)
                os.close(process)
        if self._woken in ready:
            for _ in os.read(self._woken, 16):
                ending = self._leaving.popleft()
                if self._seen:
                    add_note(self._seen, ending)

    def _close(self) -> None:
        self._take_notes(0)
        for descriptor in (*self._watched, self._woken, self._wake):
            os.close(descriptor)
