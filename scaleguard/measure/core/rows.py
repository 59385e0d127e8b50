"""Turns the tape into rows of steps and of collectives, off the training thread."""

import math
import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...records.phases import BEFORE_FORWARD, OTHER, PHASES, TO_DEVICE, VALIDATION
from ...records.steps import (
    CALL,
    CALL_COLUMNS,
    CORE_COLUMNS,
    DEVICE_COLUMNS,
    RECEIVED_BYTES,
    Array,
    Column,
    Flag,
    Purpose,
    Shape,
    label_of,
    row_type,
)
from ..gpu.host_pace import HostPace
from ..gpu.times import DeviceTimes
from ..step.collector_pauses import CollectorPauses
from .plain_steps import plain_steps
from .recorder import Recorder
from .step_values import StepValues
from .tape import PHASE_BITS, PHASE_MASK, UNMARKED_VALIDATION, Call, TapePart

# Collectives of one step past this many stay in the phases around them.
MAX_CALLS = 4096
# A callback quicker than this is not worth a name in the record.
MIN_SPAN_MS = 0.25
MAX_LABELS = 1024
# Fewer steps than this are quicker to read one by one than all at once.
MANY_STEPS = 64
_SLOTS = UNMARKED_VALIDATION + 1


class _OpenStep:
    """The sums of the step whose tape is being read.

    Lists are by phase, with the phases that only the tape uses at the end.
    """

    __slots__ = ("calls", "further", "gc", "launched", "meeting", "phases", "received", "spans", "surplus")

    def __init__(self) -> None:
        self.phases = [0.0] * _SLOTS
        self.further: dict[str, list[float]] = {}  # columns by phase that most steps do not have
        self.spans: dict[int, float] = {}  # by slot
        self.gc = 0.0
        self.received = 0  # bytes
        self.calls: dict[Call, list[float]] = {}  # the time in it, the arrival, and the end
        self.launched: dict[tuple[int, str], tuple[Call, int, int]] = {}  # by group and source: calls, bytes
        self.surplus: dict[int, Call] = {}  # by phase: one placeholder for the calls past MAX_CALLS
        # At the step's last collective among the most ranks, this holds their number, the time, and the sums
        # so far.
        self.meeting: tuple[int, float, list[float], float] | None = None

    def add(self, column: str, entry: int | Call, seconds: float) -> None:
        phase = entry & PHASE_MASK if isinstance(entry, int) else entry.phase
        self.further.setdefault(column, [0.0] * _SLOTS)[phase] += seconds * 1000


class RowBuilder:
    def __init__(
        self,
        recorder: Recorder,
        pauses: CollectorPauses,
        given: Sequence[Column] = (),
        amend: Callable[[TapePart], None] = lambda _: None,
        has_peers: bool = False,
        of_the_batch: Sequence[str] = (),
    ) -> None:
        """`given` are the columns whose values end each step's `values`. `amend` may change its entries.

        `of_the_batch` names those of them that come from the batch.
        """
        self.steps, self._amend = 0, amend
        self.columns = (*given, *CALL_COLUMNS * has_peers, *(DEVICE_COLUMNS if recorder.device else ()))
        self._recorder, self._pauses = recorder, pauses
        self._values, self._has_peers = StepValues([column.name for column in given], of_the_batch), has_peers
        self._device = DeviceTimes(recorder.device.reached) if recorder.device else None
        self._host_pace = HostPace()
        self._labels: dict[str, int] = {}
        self._met_at: dict[int, float] = {}  # by group: when its last symmetric collective ended
        self._step = _OpenStep()
        self._begin_rows()

    def take(self) -> tuple[bytes, bytes, dict[int, str]]:
        """The rows of steps and of collectives that have become complete, and the labels new in them."""
        waiting, first = self._recorder.parts, self.steps
        count, parts = len(waiting), []
        self._pauses.update()
        if count >= MANY_STEPS and not (self._has_peers or self._device):
            parts = [waiting.popleft() for _ in range(count)]
            plain = self._add_many(parts)
        else:
            plain = None
            while len(parts) < count and (not self._device or self._device.covers(waiting[0])):
                parts.append(waiting.popleft())
                self._add(parts[-1])
        rows = np.zeros(self.steps - first, row_type(CORE_COLUMNS + self.columns))
        if plain:
            rows["flags"], rows["phases"] = plain
        for name, (steps, values) in self._cells.items():
            rows[name][np.array(steps) - first] = values
        if len(rows):
            self._values.fill(rows, [part.values for part in parts if part.values is not None])
        taken = rows.tobytes(), np.array(self._calls, CALL).tobytes(), self._new_labels
        self._begin_rows()
        return taken

    def _begin_rows(self) -> None:
        self._cells: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
        self._calls: list[tuple[float, ...]] = []
        self._new_labels: dict[int, str] = {}

    def _set(self, column: str, value: Any) -> None:
        steps, values = self._cells[column]
        steps.append(self.steps)
        values.append(value)

    def _add_many(self, parts: list[TapePart]) -> tuple[Array, Array]:
        """Adds the steps that are not plain. Returns flags and phases by step, which hold for the others."""
        is_plain, flags, phases = plain_steps(parts, self._pauses.starts(), MIN_SPAN_MS)
        ends = np.array([part.values is not None for part in parts])
        steps = self.steps + np.r_[0, np.cumsum(ends)]
        for at in np.flatnonzero(~is_plain).tolist():
            self.steps = int(steps[at])
            self._add(parts[at])
        self.steps = int(steps[-1])
        return flags[ends] | Flag.PRESENT, phases[ends]

    def _add(self, part: TapePart) -> None:
        self._amend(part)
        paused: dict[int, float] = {}  # by the entry's index
        for start, end in self._pauses.until(part.times[-1]):
            if (at := bisect_right(part.times, start) - 1) >= 0:
                paused[at] = paused.get(at, 0.0) + min(end, part.times[at + 1]) - start
        self._count_launches(part.times[-1])
        if self._device:
            self._add_on_device(self._device, part, paused)
        else:
            phases, start = self._step.phases, part.times[0]
            for at, entry in enumerate(part.entries):
                end = part.times[at + 1]
                if type(entry) is int and entry <= PHASE_MASK and not paused:
                    phases[entry] += (end - start) * 1000
                elif isinstance(entry, int):
                    self._add_slot(entry, end - start, end - start, paused.get(at, 0.0))
                else:
                    self._add_call(entry, start, end)
                start = end
        if part.values is not None:
            self._close(part.flags | Flag.PRESENT)

    def _add_on_device(self, device: DeviceTimes, part: TapePart, paused: dict[int, float]) -> None:
        for at, stretch in enumerate(device.stretches(part)):
            entry, step, seconds = stretch.entry, self._step, stretch.end_s - stretch.start_s
            step.add("host_phases", entry, stretch.host_s)
            step.add("synced_phases", entry, stretch.synced_s)
            step.add("exposed_phases", entry, max(stretch.host_s - stretch.lag_s, 0.0))
            if not isinstance(entry, int):
                starved_s = stretch.starved_s * entry.only_launches
                local_s = min(max(entry.copies_s, starved_s), seconds)
                step.add("starved_phases", entry, starved_s)
                self._add_slot(entry.phase, local_s, 0.0, 0.0)
                self._add_call(entry, stretch.start_s + local_s, stretch.end_s)
                continue
            self._host_pace.add(stretch)
            if stretch.blamed is not None:
                self._add_slot(stretch.blamed, stretch.starved_s, 0.0, 0.0)
                seconds -= stretch.starved_s
            step.add("starved_phases", entry if stretch.blamed is None else stretch.blamed, stretch.starved_s)
            # A pause costs only what the device's queue did not hide.
            exposed_s = max(paused.get(at, 0.0) - stretch.lag_s, 0.0)
            self._add_slot(entry, seconds, max(stretch.host_s - stretch.synced_s, seconds), exposed_s)

    def _add_slot(self, slot: int, seconds: float, named_s: float, paused_s: float) -> None:
        step = self._step
        step.phases[slot & PHASE_MASK] += seconds * 1000
        if slot > PHASE_MASK:
            step.spans[slot] = step.spans.get(slot, 0.0) + named_s * 1000
        if paused_s:
            step.add("gc_phases", slot, min(paused_s, seconds))
            step.gc += min(paused_s, seconds) * 1000

    def _count_launches(self, until: float) -> None:
        step, launches = self._step, self._recorder.launches
        while launches and launches[0][0] < until:
            call = launches.popleft()[1]
            _, calls, size = step.launched.get(key := (call.group, call.source), (call, 0, 0))
            step.launched[key] = call, calls + 1, size + call.bytes
            step.received += call.received
            # The other side of a send needs a row to be matched with, even if this side never waits.
            if call.shape == Shape.PAIR and len(step.calls) < MAX_CALLS:
                step.calls.setdefault(call, [0.0, math.nan, 0.0])

    def _add_call(self, call: Call, start: float, end: float) -> None:
        step = self._step
        is_meeting = call.shape == Shape.SYMMETRIC and call.purpose != Purpose.SAVING
        if is_meeting and (not step.meeting or call.members >= step.meeting[0]):
            step.meeting = call.members, end, step.phases[:], step.gc
        arrival_ms = (start - self._met_at.get(call.group, math.nan)) * 1000
        if call.shape == Shape.SYMMETRIC:
            self._met_at[call.group] = end
        if len(step.calls) >= MAX_CALLS and call not in step.calls:
            stand_in = Call("", "further collectives", 0, 0, Shape.PAIR, Purpose.TRAINER, call.phase)
            call = step.surplus.setdefault(call.phase, stand_in)
        sums = step.calls.setdefault(call, [0.0, arrival_ms, end])
        sums[0] += (end - start) * 1000
        sums[2] = end

    def _close(self, flags: int) -> None:
        step, met_at = self._step, math.inf
        if step.meeting:
            flags |= Flag.MET
            _, met_at, head, gc_head = step.meeting
            self._set("tail", _by_phase(list(map(operator.sub, step.phases, head)), flags))
            if step.gc:
                self._set("gc_tail", step.gc - gc_head)
        if self._device and (excess := self._host_pace.step_ends(bool(flags & (Flag.MET | Flag.ESTIMATED)))):
            self._set("covered_phases", excess)
        if step.received:
            self._set(RECEIVED_BYTES, step.received)
        for column, sums in step.further.items():
            self._set(column, _by_phase(sums, flags))
        if step.spans and max(step.spans.values()) >= MIN_SPAN_MS:
            self._name_slowest(step.spans)
        self._set("flags", flags)
        self._set("phases", _by_phase(step.phases, flags))
        # The first row of each source carries all its launches. A source that never blocked gets a 0 ms row.
        for call, sums in step.calls.items():
            _, calls, size = step.launched.pop((call.group, call.source), (call, 0, 0))
            self._add_row(call, calls, size, sums[0], sums[1], sums[2] > met_at)
        for call, calls, size in step.launched.values():
            self._add_row(replace(call, members=0, sequence=0), calls, size, 0.0, math.nan, False)
        self.steps += 1
        self._step = _OpenStep()

    def _add_row(
        self, call: Call, calls: int, size: int, ms: float, arrival_ms: float, in_tail: bool
    ) -> None:
        batch_ms = self._step.calls.get(call.batch, [0.0])[0] if call.batch else 0.0
        identity = self.steps, call.group, call.sequence, call.members, self._label(call.source)
        self._calls.append(
            (*identity, calls, size, ms, batch_ms, arrival_ms, call.shape, call.purpose, call.phase, in_tail)
        )

    def _name_slowest(self, spans: dict[int, float]) -> None:
        labels, times = [0, 0], [0.0, 0.0]
        for place, (slot, ms) in enumerate(sorted(spans.items(), key=lambda span: -span[1])[:2]):
            if ms >= MIN_SPAN_MS:
                labels[place], times[place] = self._label(self._recorder.names[slot >> PHASE_BITS]), ms
        self._set("span_labels", labels)
        self._set("span_ms", times)

    def _label(self, name: str) -> int:
        label = self._labels.get(name)
        if label is None:
            label = label_of(name)
            if len(self._labels) < MAX_LABELS:
                self._labels[name], self._new_labels[label] = label, name
        return label


def _by_phase(sums: list[float], flags: int) -> list[float]:
    """Add the phases that only the tape uses to those that they are reported as."""
    sums[OTHER if flags & Flag.NO_FORWARD else TO_DEVICE] += sums[BEFORE_FORWARD]
    sums[VALIDATION] += sums[UNMARKED_VALIDATION]
    return sums[: len(PHASES)]
