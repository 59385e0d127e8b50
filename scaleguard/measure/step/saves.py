"""Times `torch.save` and safetensors together with the function that calls them, and notes the size.

Nothing marks where a plain loop's checkpoint begins or ends. So the time in `other` next to a save belongs to
it, unless the stack samples show that the program was outside the saving function.
"""

import sys
import time
from collections import Counter, deque
from itertools import groupby
from threading import get_ident
from typing import Any

import torch

from ...records.phases import CHECKPOINT, OTHER
from ...records.steps import Flag
from ..core.instrument import Instrument, Rank
from ..core.memory import local_part
from ..core.passive import attribute, bytes_in, is_a, items, tensors_of, unobserved
from ..core.tape import TapePart, phase_of
from ..core.wrapping import Function, always
from ..stacks.frames import Stack, frames_of, is_own

# The user's functions that call backward in this many first steps count as training functions.
FIRST_STEPS = 3
MAX_SAVERS, MAX_SAMPLES = 16, 256
# What is saved is searched for tensors as far as this.
MAX_VISITS = 65_536

# This is a function and its file, with a line, or with 0 for all of it.
_Code = tuple[str, str, int]


class Saves(Instrument):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._training: set[_Code] = set()
        self._savers: frozenset[_Code] = frozenset()
        self._samples: deque[tuple[float, Stack]] = deque(maxlen=MAX_SAMPLES)  # those in `other`
        self._votes: Counter[tuple[bool, bool]] = Counter()  # by whether a save precedes, and one follows
        self._in_step = self._largest = 0, 0  # bytes, as in `Counters`
        self._in_background: set[int] = set()  # the other threads that are saving
        self._times_safetensors = False
        self._has_saved_in_background = False  # since the step began

    def install(self) -> None:
        self.patches.require(torch.serialization, "_save", self._save, "checkpoint", when=always)

    def step_begins(self, batch: Any) -> None:
        if self._in_background:
            self.recorder.flag(Flag.SAVING)
            self.rank.attend_next()
        # A program may have imported `save_file` by name, so the function that it calls is wrapped.
        if not self._times_safetensors and attribute(
            home := sys.modules.get("safetensors.torch"), "save_file"
        ):
            self._times_safetensors = True
            self.patches.wrap(home, "serialize_file", self.timed)

    def backward_begins(self, tensors: Any) -> None:
        if self.recorder.steps <= FIRST_STEPS:
            self._training.update((*code[:2], line) for code in _own_lines() for line in (0, code[2]))

    def step_ends(self) -> None:
        self.recorder.flag(Flag.SAVING * self._has_saved_in_background)
        self._in_step, self._has_saved_in_background = (0, 0), False

    def counters(self) -> dict[str, Any]:
        return dict(zip(("saved_bytes", "saved_tensor_bytes"), self._largest, strict=True))

    def is_saving(self, stack: Stack) -> bool:
        """Take note of a sample in `other`. The stack sampler calls this."""
        self._samples.append((time.perf_counter(), stack))
        return self._has_saver(stack)

    def widen(self, part: TapePart) -> None:
        """Book the time around the saves on this tape to them. The background thread calls this."""
        if not self._savers or CHECKPOINT not in part.entries:
            return
        samples = [
            (moment, self._has_saver(stack))
            for moment, stack in self._samples.copy()
            if moment >= part.times[0]
        ]
        slots = [at for at, entry in enumerate(part.entries) if type(entry) is int]
        runs = [(slot, list(places)) for slot, places in groupby(slots, part.entries.__getitem__)]
        padded = [None, *(slot for slot, _ in runs), None]
        for (slot, places), before, after in zip(runs, padded, padded[2:], strict=False):
            if slot == OTHER and any(side := (before == CHECKPOINT, after == CHECKPOINT)):
                for at in places:
                    seen = [
                        found for moment, found in samples if part.times[at] <= moment < part.times[at + 1]
                    ]
                    votes = 2 * sum(seen) - len(seen)
                    self._votes[side] += votes
                    if (votes if seen else self._votes[side]) >= 0:
                        part.entries[at] = CHECKPOINT

    def timed(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that saves, or that waits for a save."""
        self.rank.attend()
        if self.recorder.current == OTHER:
            self.rank.facts.attempt("find the function that saves", self._note_saver, None)
        self.rank.tell("save_begins")
        return self.recorder.within(CHECKPOINT, function, *args, **kwargs)

    def _has_saver(self, stack: Stack) -> bool:
        """Whether the user's innermost frame in `stack` is a saving function.

        The user's other functions that it calls do not count, since they may evaluate.
        """
        name, file, line, _ = next((frame for frame in reversed(stack) if frame[3]), ("", "", 0, False))
        return not self._savers.isdisjoint([(name, file, 0), (name, file, line)])

    def _save(self, original: Function, saved: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.recorder.is_own_thread():
            self._in_background.add(get_ident())
            self.rank.attend_next()
            # A save that stops training may have threads of its own.
            self._has_saved_in_background |= phase_of(self.recorder.current) != CHECKPOINT
            try:
                return original(saved, *args, **kwargs)
            finally:
                self._in_background.discard(get_ident())
        result = self.timed(original, saved, *args, **kwargs)
        sizes = self.rank.facts.attempt("measure a checkpoint", lambda: _sizes(saved), (0, 0))
        self._in_step = self._in_step[0] + sizes[0], self._in_step[1] + sizes[1]
        self._largest = max(self._largest, self._in_step)
        return result

    def _note_saver(self) -> None:
        """Notes the code that saves: the user's innermost function, or its line if it also trains."""
        for function, file, line in _own_lines()[:1]:
            saver = function, file, line * ((function, file, 0) in self._training)
            if saver not in self._training and len(self._savers) < MAX_SAVERS:
                self._savers |= {saver}


def _own_lines() -> list[_Code]:
    own = filter(is_own, frames_of(get_ident()))
    return [(frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno) for frame in own]


def _sizes(saved: Any) -> tuple[int, int]:
    """The bytes that `torch.save` writes for the tensors in `saved`, and those of the tensors themselves."""
    queue, storages, own = [saved], {}, 0
    for value in queue:
        if is_a(value, list, tuple, dict):
            queue += items(value, MAX_VISITS - len(queue)) if len(queue) < MAX_VISITS else []
        elif is_a(value, torch.nn.Module):
            queue += [*tensors_of(value), *tensors_of(value, "_buffers")]
        elif (tensor := local_part(value)) is not None:
            with unobserved():
                storage = torch.Tensor.untyped_storage(tensor)
            storages[storage._cdata], own = storage.nbytes(), own + bytes_in(tensor)
    return sum(storages.values()), own
