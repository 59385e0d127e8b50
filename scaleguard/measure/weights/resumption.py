"""Notes on rank 0 the weights and step count that a run starts from, and the weights in its checkpoints."""

import math
import time
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace

from ...records.lineage import Lineage, Mark
from ...records.steps import Flag
from ..core.instrument import Instrument, Rank
from ..core.memory import local_part
from ..core.passive import attribute, unobserved
from ..gpu.clock import DeviceClock
from ..loop import Setting
from .values import Values

MAX_MARKS, TENSORS = 64, 8
# A new mark is written at once, in case a kill follows, but no more often than this.
WAKE_PAUSE_S = 0.2
# After a step whose updates a brief step would have miscounted, this many are measured in full.
ATTENDED_STEPS = 1024

_Use = Callable[[list[Any]], None]


class Resumption(Instrument):
    """The weights are read before the first update. They are read as a save begins, and again before the next
    update, since a program may swap others in while it saves.

    Without a trainer's count, the job's count is that of the first optimizer to step. A brief step with
    an update counts as one, so steps are brief only while that holds for the others.
    """

    def __init__(
        self,
        rank: Rank,
        setting: Setting,
        lineage: Lineage,
        device: torch.device,
        clock: DeviceClock | None,
        wake: Callable[[], None],
    ) -> None:
        super().__init__(rank)
        self.lineage = lineage  # Whenever this is replaced, it is written again.
        self._trainer_count, self._updates = setting.job_step, setting.updates_before
        self._on_device: Values[_Use] = Values(device, clock)
        self._on_host: Values[_Use] = Values(device, None)  # Without a clock it reads the CPU's memory.
        self._wake, self._woke_at = wake, -math.inf
        self._optimizer: weakref.ref[Any] | None = None
        self._first = self._reported = 0
        self._updates_before: int | None = None  # as the open step began, if it began in full
        self._saved_at: int | None = None  # the count at a checkpoint that no update has followed yet
        self._is_stepping = self._has_read_count = False

    def moved(self) -> int:
        """How far the count has moved since the last call."""
        before, self._reported = self._reported, self._counted()
        return max(self._reported - before, 0)

    def step_begins(self, batch: Any) -> None:
        self._updates_before = self._updates
        if self.recorder.steps == 1 and self._trainer_count:
            self._first = int(self._trainer_count())
            self._note(first_count=self._first)

    def save_begins(self) -> None:
        optimizer = self._optimizer and self._optimizer()
        if optimizer is not None and self._saved_at != (counted := self._counted()):
            self._saved_at = counted
            self._attempt(self._read_saved, optimizer, counted)

    def optimizer_steps(self, optimizer: Any) -> None:
        if self._optimizer is None:
            if self.recorder.held is None and type(optimizer).__weakrefoffset__:
                self._optimizer, self._is_stepping = weakref.ref(optimizer), True
                self._attempt(self._read_start, optimizer)
        elif (first := self._optimizer()) is optimizer:
            self._is_stepping = True
            if (saved_at := self._saved_at) is not None:
                self._saved_at = None
                self._attempt(self._read_saved, optimizer, saved_at)
        elif first is None and not self._trainer_count and self.lineage.first_count is not None:
            self._note(first_count=None)  # The next attempt would show another optimizer's count.

    def step_ends(self) -> None:
        if self._on_device.is_waiting:
            self._attempt(self._take_arrived)
        before, self._updates_before = self._updates_before, None
        has_updated = bool(self.recorder.flags & Flag.UPDATED)
        if before is not None and not self._trainer_count and self._updates - before != has_updated:
            self.rank.attend_next(ATTENDED_STEPS)
        elif self._saved_at is not None:
            self.rank.attend_next()

    def optimizer_stepped(self, optimizer: Any) -> None:
        if not self._is_stepping or self._trainer_count:
            return
        # A wrapper such as ZeRO's keeps no state, but steps an optimizer that does.
        if not self._has_read_count:
            self._attempt(self._read_count, optimizer)
        # A subclass that calls its parent's step fires this twice.
        if self._optimizer and self._optimizer() is optimizer:
            self._updates, self._is_stepping, self._has_read_count = self._updates + 1, False, True

    def close(self) -> None:
        self._trainer_count = None
        self._on_device.close()

    def _counted(self) -> int:
        if self._trainer_count:
            return int(self._trainer_count()) - self._first
        return self._updates + self.recorder.brief_updates

    def _read_start(self, optimizer: Any) -> None:
        rate = next(iter(_groups(optimizer)), {}).get("lr")
        self._note(first_rate=rate if type(rate) is float and math.isfinite(rate) else None)
        if not self._updates:  # Otherwise these are no longer the weights that the run was given.
            self._ask(_weights(optimizer), lambda values: self._note(first_weights=_checksum(values)))

    def _read_saved(self, optimizer: Any, counted: int) -> None:
        def note(values: list[Any]) -> None:
            if (mark := Mark(counted, _checksum(values))) not in self.lineage.marks:
                self._note(marks=(*self.lineage.marks[1 - MAX_MARKS :], mark))

        self._ask(_weights(optimizer), note)

    def _read_count(self, optimizer: Any) -> None:
        done, state = self._updates + 1, attribute(optimizer, "state")
        holders = [*(dict.values(state) if isinstance(state, dict) else ()), *_groups(optimizer)]
        counts = [one["step"] for one in holders if isinstance(one, dict) and "step" in one]

        def note(values: list[Any]) -> None:
            # A parameter that some steps leave out has a lower count.
            self._note(first_count=max(round(max(float(one[0]) for one in values)) - done, 0))

        if numbers := [[count] for count in counts if type(count) in (int, float)]:
            note(numbers)
        else:
            self._ask(_spread(counts), note)

    def _ask(self, tensors: list[Any], use: _Use) -> None:
        parts = [part for tensor in tensors if (part := local_part(tensor)) is not None and part.numel()]
        for values in (self._on_device, self._on_host):
            if readable := list(filter(values.can_read, parts)):
                values.ask(readable, use)
                return self._take_arrived()

    def _take_arrived(self) -> None:
        for use, values in (*self._on_host.arrived(), *self._on_device.arrived()):
            use(values)

    def _note(self, **fields: Any) -> None:
        self.lineage = replace(self.lineage, **fields)
        if "marks" in fields and (now := time.monotonic()) >= self._woke_at + WAKE_PAUSE_S:
            self._woke_at = now
            self._wake()

    def _attempt(self, read: Callable[..., None], *args: Any) -> None:
        with unobserved():
            self.rank.facts.attempt("note where the job resumes from", lambda: read(*args), None)


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    return [group for group in attribute(optimizer, "param_groups") or () if isinstance(group, dict)]


def _weights(optimizer: Any) -> list[Any]:
    weights = (weight for group in _groups(optimizer) for weight in group.get("params", ()))
    return _spread([weight for weight in weights if weight.requires_grad])


def _spread(tensors: list[Any]) -> list[Any]:
    """Up to TENSORS evenly spaced tensors, starting from the last, which is the likeliest to be trained."""
    return tensors[:: -max(math.ceil(len(tensors) / TENSORS), 1)]


def _checksum(values: list[Any]) -> int:
    return zlib.crc32(b"".join(one.astype("f4").tobytes() for one in values))
