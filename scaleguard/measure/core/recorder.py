"""The training thread's side of measuring: it notes when each phase begins, and cuts the tape into steps.

Exactly one entry is open at any time, so phases exclude each other and add up to the wall clock whatever
order the trainer's events come in. A fault in here stops the recorder, and is never raised.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

import torch

from ...jobs_errors import is_kernel_fault, reraise_if_the_jobs
from ...records.phases import BACKWARD, CALLBACKS, CHECKPOINT, FORWARD, OTHER, VALIDATION
from ...records.steps import Flag, Purpose
from ...records.wording import printable
from ..gpu.clock import DeviceClock
from .tape import PHASE_BITS, PHASE_MASK, Call, Entry, TapePart, end_of_training

# A tape this long is handed over before its step ends, as in a long validation full of collectives.
MAX_TAPE = 8192
# Very short steps wake the background thread early, to keep what waits for it small.
WAKE_AT_PARTS = 2048
# The background thread loses the GIL in each NumPy call, and very short steps release it too briefly for that
# thread to get it back. So while the number of queued parts is in this range, each step sleeps for YIELD_S.
# Beyond the range, the thread is held up by something other than the GIL.
YIELD_AT_PARTS, YIELD_S = range(2304, 4096), 0.00002
# This many pile up if the background thread is held up for as many steps, or a device never catches up.
MAX_PARTS = 16_384
# Callback names come from the user's code and could be new on every step, so their number is capped.
MAX_NAMES = 256
MAX_LAUNCHES = 65_536
# These flags of a nested trainer hold for the step around it too.
_KEPT_FLAGS = Flag.UNOBSERVED | Flag.ESTIMATED
# An inner entry does not interrupt these.
_OUTER = VALIDATION, CHECKPOINT
_BRIEF, _BACKWARD, _UPDATED = Flag.BRIEF, Flag.BACKWARD, Flag.UPDATED

# This gives -1 outside a backward pass.
graph_task: Callable[[], int] | None = getattr(torch._C, "_current_graph_task_id", None)


class Recorder:
    """Records the phases of each step on the tape.

    Other classes read its attributes, but never write them.
    """

    def __init__(
        self,
        failed: Callable[[Exception], None],
        wake: Callable[[], None],
        device: DeviceClock | None = None,
        open_ended: bool = False,
        now: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.device = device
        self.thread: int | None = get_ident()  # It is None once stopped, and all wrappers then pass through.
        self.current: Entry = OTHER
        self.flags = 0  # of the open step
        self.last_flags = 0  # of the step before it
        self.values: list[float] = [0, 0, 0]  # of the open step, as in TapePart
        self.steps = 0  # that have begun
        self.numbered_step = 0  # Collectives are numbered within this step, which may be about to begin.
        self.epochs = 0  # that have begun
        self.out_of_batches = False  # in the current epoch
        self.beats = 0  # signs of progress that leave nothing on the tape
        self.brief_updates = 0  # the brief steps in which an optimizer has stepped
        self.backward_depth = 0
        self.backward_thread: int | None = None  # the one that runs backward, once it has been seen
        self.held: int | None = None  # the slot that a nested trainer's time goes to, while one runs
        self.open_ended = open_ended  # Nothing says when training is over.
        self.device_has_failed = False  # A CUDA kernel of the job has failed.
        self.names = [""]
        self.parts: deque[TapePart] = deque()  # for the background thread
        # also for the background thread
        self.launches: deque[tuple[float, Call]] = deque(maxlen=MAX_LAUNCHES)
        self._failed, self._wake, self._now = failed, wake, now
        self._tape: list[Any] = []
        self._slots: dict[str, int] = {}
        self._cut: int | None = None  # the place on the tape where the next step begins, should there be one
        self._next_flags = 0
        # While the tape is shorter than this, an entry needs no check. That holds in a brief step on a CPU,
        # until it validates, saves or runs another trainer.
        self._unchecked = 0
        self._streak_steps, self._streak_until = 0, 0.0
        self._here(on_device=True)

    @property
    def progress(self) -> tuple[int, int, int]:
        """A value that changes whenever the training thread makes progress."""
        return self.steps, len(self._tape), self.beats

    @property
    def open_step(self) -> tuple[int, float]:
        """The number of the open step, and when its tape begins. Another thread may ask."""
        return self.steps, self._tape[0]

    @property
    def between_batches(self) -> bool:
        """Whether the next step has begun, but its batch has not come."""
        return (self._cut is not None or not self.steps) and not self.out_of_batches

    def is_own_thread(self) -> bool:
        return self.thread == get_ident()

    def is_training(self) -> bool:
        """Whether this is the training thread, or autograd's, which runs backward for it on a GPU."""
        if self.thread == get_ident():
            return True
        return self.backward_depth > 0 and self.thread is not None and (not graph_task or graph_task() >= 0)

    def is_measuring(self) -> bool:
        """Whether this is the training thread, outside any nested trainer. A call is a sign of progress."""
        if self.thread != get_ident():
            return False
        self.beats += 1
        return self.held is None

    def entry_at(self, ago_s: float) -> Entry:
        """The entry that was open a moment ago. Another thread may ask."""
        tape, moment = self._tape, self._now() - ago_s
        at = len(tape) - 2
        while at > 0 and tape[at] > moment:
            at -= 2
        return tape[at + 1]  # type: ignore[no-any-return]

    def enter(self, entry: Entry, inner: bool = False) -> Entry:
        """Begin `entry`, and return the one that it ends.

        An `inner` entry does not interrupt validation or a checkpoint, whose time it is then part of.
        """
        previous = self.current
        if len(self._tape) < self._unchecked and entry not in _OUTER:
            self._tape += self._now(), entry
            self.current = entry
            return previous
        self._unchecked = 0
        if self.held is not None:  # A nested trainer's collectives are still timed, since ranks wait in them.
            self.beats += 1
            entry = self.held if type(entry) is int and entry != CHECKPOINT else entry
        if inner and (previous == CHECKPOINT or (previous == VALIDATION and entry != CHECKPOINT)):
            self.beats += 1
        elif entry != previous and self.thread is not None:
            try:
                if len(self._tape) >= MAX_TAPE and type(previous) is int and not self.backward_depth:
                    self._hand_over(self._here(), None)
                now = self._now()
                if self.device:
                    self.device.entry_ends(previous, now)
                self._tape += (now, entry)
                self.current = entry
            except Exception as error:
                self.fail(error)
        return previous

    def within(self, entry: Entry, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function`, and book its time to `entry`."""
        previous = self.enter(entry, type(entry) is int)
        try:
            return function(*args, **kwargs)
        finally:
            self.enter(previous)

    def launched(self, call: Call) -> None:
        """Count a collective. The time for which it blocks the rank is entered like a phase."""
        if self.held is not None and call.purpose == Purpose.GRADIENTS:
            call.source, call.purpose = "a nested trainer", Purpose.TRAINER
        self.flags |= Flag.REDUCED * (call.purpose == Purpose.GRADIENTS)
        self.launches.append((self._now(), call))

    def flag(self, flags: int) -> None:
        self.flags |= flags

    def forward_begins(self, inner: bool = False) -> Entry:
        self.flags &= ~Flag.NO_FORWARD
        return self.enter(FORWARD, inner)

    def backward_begins(self) -> Entry:
        self.flags |= _BACKWARD
        previous = self.enter(BACKWARD)
        self.backward_depth += 1
        return previous

    def backward_runs_here(self, *_: object) -> None:
        self.backward_thread = get_ident()

    def backward_ends(self, following: Entry) -> None:
        self.backward_depth -= 1
        self.enter(following)

    def optimizer_stepped(self, is_brief: bool = False) -> None:
        if is_brief and self.held is None and not self.flags & _UPDATED:
            self.brief_updates += 1
        self.flags |= _UPDATED
        if self.device:
            self.device.work_launched()

    def step_done(self, trainer_step: int | None, columns: list[float]) -> None:
        if trainer_step is not None:
            self.values[0] = trainer_step & 0xFFFFFFFF
        self.values += columns

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Keep the current entry open while another trainer runs inside this one's step or callback."""
        held, flags, depth = self.held, self.flags, self.backward_depth
        try:
            self._unchecked = 0
            self.held = self.current if isinstance(self.current, int) else self.current.phase
            yield
        finally:
            self.held, self.flags, self.backward_depth = held, flags | self.flags & _KEPT_FLAGS, depth

    def callback_slot(self, name: str) -> int:
        """The slot of a callback, logger or handler."""
        if name not in self._slots:
            if len(self.names) > MAX_NAMES:
                return CALLBACKS
            self.names.append(printable(name))
            self._slots[name] = (len(self.names) - 1) << PHASE_BITS | CALLBACKS
        return self._slots[name]

    def in_callback(self) -> bool:
        return type(self.current) is int and self.current & PHASE_MASK == CALLBACKS

    def epoch_begins(self, here: bool = True) -> None:
        """With `here` the next step begins now, even if a fetch that found no batch came before."""
        self.epochs += 1
        self.out_of_batches = False
        self._next_flags, self._streak_steps = Flag.EPOCH_START, 0
        self._cut = None if here else self._cut
        self.fetch_begins()

    def epoch_ends(self) -> None:
        self.out_of_batches = True

    def fetch_begins(self, phase: int | None = None) -> None:
        """Enter `phase`. The next step begins here, unless it has begun already or no batch comes."""
        if self._cut is not None:
            if phase is not None:
                self.enter(phase)
        elif self._unchecked and phase is not None:
            self._cut, self.current = len(self._tape), phase
            self._tape += self._now(), phase
        elif self.thread is not None:
            try:
                self._cut = self._here(phase)
            except Exception as error:
                self.fail(error)

    def step_is_over(self) -> None:
        """All ranks end their step here, so the collectives that follow are those of the next one."""
        self.fetch_begins()
        self.numbered_step = self.steps + 1

    def input_comes(self, samples: int, input_size: int) -> None:
        self.values[1] += samples
        self.values[2] += input_size

    def no_step_began(self, slot: int) -> None:
        """Undo the latest `fetch_begins`, book the time since then to `slot`, and stay in `slot`."""
        self.enter(slot)
        cut, self._cut = self._cut, None
        for at in range(len(self._tape) if cut is None else cut + 1, len(self._tape), 2):
            if type(self._tape[at]) is int:
                self._tape[at] = slot

    def batch_begins(self, samples: int, input_size: int, flags: int = 0) -> None:
        if self.thread is None:
            return
        try:
            if self.steps:
                self._hand_over(self._here() if self._cut is None else self._cut, self.values)
                self.last_flags, self.flags = self.flags, 0
            if self.device:
                self.device.next_step()
        except Exception as error:
            self.fail(error)
        self.steps = self.numbered_step = self.steps + 1
        self.flags |= self._next_flags | flags
        self.values, self._next_flags, self._cut = [self.steps, samples, input_size], 0, None
        is_plain = flags & _BRIEF and not self.device and self.current not in _OUTER and self.held is None
        self._unchecked = MAX_TAPE if is_plain and self.thread is not None else 0

    def allow_streak(self, steps: int, until: float) -> None:
        """Let `streak_goes_on` begin brief steps, until there are `steps` in all or it is `until`."""
        room = WAKE_AT_PARTS - 2 - len(self.parts)  # Only `batch_begins` wakes the background thread.
        self._streak_steps, self._streak_until = min(steps, self.steps + room), until

    def streak_goes_on(self) -> bool:
        """Like `batch_begins` for a brief step that follows a plain one. Returns whether it could do so."""
        tape, end, steps = self._tape, self._cut, self.steps + 1
        if not (end and self._unchecked and steps <= self._streak_steps and tape[end] < self._streak_until):
            return False
        self._tape, self._cut = tape[end:], None
        self.parts.append(TapePart(tape[: end + 1 : 2], tape[1:end:2], self.flags, self.values))
        self.steps, self.flags, self.values = steps, _BRIEF, [steps, 0, 0]
        return True

    def stop(self, keep_open_step: bool, patience_s: float = 1.0) -> None:
        """End the tape. A device gets `patience_s` to reach its last marks, and is only polled."""
        thread, self.thread, self._unchecked = self.thread, None, 0
        try:
            if thread is not None and self.steps:
                last = self._here(on_device=True)
                # A step whose batch was done when the next fetch failed is whole, up to that fetch.
                end = last if keep_open_step else self._cut
                if keep_open_step and self.open_ended:
                    end = end_of_training(self._tape, self._cut) or None
                if end is not None:
                    self._hand_over(end, self.values)
                if self.device:
                    self.device.catch_up(patience_s)
        except Exception as error:
            self.device_has_failed |= is_kernel_fault(error)
            # In a run that has already failed, the job's own exception is the one to raise.
            if keep_open_step or not self.device_has_failed:
                reraise_if_the_jobs(error)
                self._failed(error)
        finally:
            if self.device:
                self.device.close()

    def abandon(self) -> None:
        """Stop silently, and drop the open step. Any thread may call this."""
        self.thread, self._unchecked = None, 0

    def fail(self, error: Exception) -> None:
        was_running, self._unchecked = self.thread is not None, 0
        if is_kernel_fault(error):  # Every later call into CUDA would raise it again.
            self.thread, self.device_has_failed = None, True
        reraise_if_the_jobs(error)
        if was_running and not self.device_has_failed:
            self.thread = None
            self._failed(error)

    def _here(self, entry: Entry | None = None, on_device: bool = False) -> int:
        """Note the time, go on with `entry` or the current one, and return that place on the tape."""
        now = self._now()
        if self.device:
            (self.device.mark if on_device else self.device.entry_ends)(self.current, now)
        self.current = self.current if entry is None else entry
        self._tape += (now, self.current)
        return len(self._tape) - 2

    def _hand_over(self, end: int, values: list[float] | None) -> None:
        tape = self._tape
        part = TapePart(tape[: end + 1 : 2], tape[1:end:2], self.flags, values)
        self._tape, self._cut = tape[end:], None if self._cut is None else 0
        self.parts.append(part)
        self.beats += 1
        if (waiting := len(self.parts)) % WAKE_AT_PARTS == 0 or self.steps == 1:
            if waiting >= MAX_PARTS:
                raise RuntimeError(f"{MAX_PARTS} steps are waiting to be read")
            self._wake()
        if waiting in YIELD_AT_PARTS:
            time.sleep(YIELD_S)
