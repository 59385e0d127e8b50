"""The training thread's side of measuring: it notes when each phase begins, and cuts the tape into steps.

Exactly one entry is open at any time, so phases exclude each other and add up to the wall clock whatever
order the trainer's events come in. No method raises.
"""

import time
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any

from ..records.phases import CALLBACKS, CHECKPOINT, OTHER, VALIDATION
from ..records.steps import Flag
from .clocks import Clock
from .tape import PHASE_BITS, PHASE_MASK, Entry, Piece, Point

# A tape this long is handed over before its step ends, as in a long validation full of collectives.
MAX_TAPE = 8192
# Very short steps wake the background thread early, to keep what waits for it small.
WAKE_AT_PIECES = 512
# Only a background thread that has died, or a device that never catches up, lets this many pile up.
MAX_PIECES = 16_384
# Names are the user's, and could be new on every step.
MAX_NAMES = 256
# The youngest generation's collections are shorter than this, and happen all the time.
MIN_PAUSE_S = 0.0005


class Recorder:
    def __init__(self, clock: Clock, failed: Callable[[Exception], None], wake: Callable[[], None]) -> None:
        self.clock = clock
        self.thread: int | None = get_ident()  # None once stopped: every wrapper then only passes through
        self.current: Entry = OTHER
        self.flags = 0  # of the open step
        self.steps = 0  # begun
        self.epochs = 0  # begun
        self.out_of_batches = False  # in the current epoch
        self.beats = 0  # signs of progress that leave no mark
        self.backward_depth = 0
        self.names = [""]
        self.pieces: deque[Piece] = deque()  # read by the clock, for the background thread
        self._failed, self._wake = failed, wake
        self._mark, self._lags = clock.mark, clock.lags
        self._tape: list[Any] = [clock.mark(), OTHER]
        self._unread: deque[Piece] = deque()
        self._slots: dict[str, int] = {}
        self._cut: int | None = None  # where the next step begins, should there be one
        self._next_flags = 0
        self._samples = self._input_size = 0
        self._pauses: list[tuple[int, float]] = []
        self._pause_began = 0.0

    @property
    def progress(self) -> tuple[int, int, int]:
        """Changes whenever the training thread gets anywhere."""
        return self.steps, len(self._tape), self.beats

    @property
    def between_batches(self) -> bool:
        """Whether the next step has begun, but its batch has not come."""
        return (self._cut is not None or not self.steps) and not self.out_of_batches

    def enter(self, entry: Entry, nested: bool = False) -> Entry:
        """Begin `entry`, and return the one that it ends.

        If it is `nested`, validation and checkpoints keep it for themselves.
        """
        previous = self.current
        if nested and (previous == CHECKPOINT or (previous == VALIDATION and entry != CHECKPOINT)):
            self.beats += 1
        elif entry != previous and self.thread is not None:
            try:
                if len(self._tape) >= MAX_TAPE and type(previous) is int and not self.backward_depth:
                    self._hand_over(self._here(), ends_step=False)
                self._tape += (self._mark(), entry)
                self.current = entry
            except Exception as error:
                self.fail(error)
        return previous

    def just_left(self, point: Point) -> bool:
        """Whether `point` can be entered again and still lie within one piece."""
        tape = self._tape
        return 4 <= len(tape) < MAX_TAPE and tape[-3] is point and self._cut != len(tape) - 2

    def callback_slot(self, name: str) -> int:
        """The slot of a callback, logger or handler."""
        if name not in self._slots:
            if len(self.names) > MAX_NAMES:
                return CALLBACKS
            self._slots[name] = len(self.names) << PHASE_BITS | CALLBACKS
            self.names.append(name)
        return self._slots[name]

    def in_callback(self) -> bool:
        return type(self.current) is int and self.current & PHASE_MASK == CALLBACKS

    def epoch_begins(self) -> None:
        """The next step begins here, even if a fetch that found no batch came before."""
        self.epochs += 1
        self.out_of_batches = False
        self._next_flags = Flag.EPOCH_START
        self._cut = None
        self.fetch_begins()

    def fetch_begins(self, phase: int | None = None) -> None:
        """The next step begins here, with `phase`, unless it has begun already or no batch comes."""
        if self._cut is None and self.thread is not None:
            try:
                self.current = self.current if phase is None else phase
                self._cut = self._here()
            except Exception as error:
                self.fail(error)

    def batch_begins(self, samples: int, input_size: int) -> None:
        if self.thread is None:
            return
        try:
            if self.steps:
                self._hand_over(self._here() if self._cut is None else self._cut, ends_step=True)
                self.flags = 0
            if self._lags:
                self.clock.next_step()
        except Exception as error:
            self.fail(error)
        self.steps += 1
        self.flags |= self._next_flags
        self._samples, self._input_size, self._next_flags, self._cut = samples, input_size, 0, None

    def stop(self, keep_open_step: bool, patience_s: float = 1.0) -> None:
        """End the tape. A device gets `patience_s` to reach the last marks, and is only polled."""
        if self.thread is None:
            return
        self.thread = None
        try:
            # A step whose batch was done when the next fetch failed is whole, up to that fetch.
            end = self._here() if keep_open_step else self._cut
            if self.steps and end is not None:
                self._hand_over(end, ends_step=True)
            deadline = time.monotonic() + patience_s
            while self._unread and time.monotonic() < deadline:
                time.sleep(0.001)
                self._read()
        except Exception as error:
            self._failed(error)

    def fail(self, error: Exception) -> None:
        if self.thread is not None:
            self.thread = None
            self._failed(error)

    def collecting(self, stage: str, _: dict[str, int]) -> None:
        """For `gc.callbacks`. A collection on any thread holds the GIL, and so stops this one."""
        if stage == "start":
            self._pause_began = time.perf_counter()
        elif self._pause_began and self.thread is not None and len(self._pauses) < MAX_TAPE:
            seconds = time.perf_counter() - self._pause_began
            if seconds >= MIN_PAUSE_S:
                self._pauses.append((len(self._tape) // 2 - 1, seconds))

    def _here(self) -> int:
        """Make a mark without changing the entry, and return its place on the tape."""
        self._tape += (self._mark(), self.current)
        return len(self._tape) - 2

    def _hand_over(self, end: int, ends_step: bool) -> None:
        tape, pauses, count = self._tape, self._pauses, end // 2
        self._tape = tape[end:]
        self._pauses = [(index - count, s) for index, s in pauses if index >= count] if pauses else []
        if self._cut is not None:
            self._cut = 0
        self.beats += 1
        marks, entries = tape[: end + 1 : 2], tape[1:end:2]
        piece = Piece(marks, entries, pauses, ends_step, self.flags, self._samples, self._input_size)
        if self._lags:
            self._unread.append(piece)
            self._read()
        else:
            self.pieces.append(piece)
        waiting = len(self.pieces) + len(self._unread)
        if (waiting and waiting % WAKE_AT_PIECES == 0) or self.steps == 1:
            if waiting >= MAX_PIECES:
                raise RuntimeError(f"{MAX_PIECES} steps are waiting to be read")
            self._wake()

    def _read(self) -> None:
        unread = self._unread
        while unread and (times := self.clock.read(unread[0].marks)) is not None:
            unread[0].marks = times
            self.pieces.append(unread.popleft())
