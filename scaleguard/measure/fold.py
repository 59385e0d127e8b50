"""Turns pieces of tape into STEP and POINT rows, off the training thread."""

import math
import operator
import struct
from typing import Any

from ..records.phases import OTHER, PHASES, TO_DEVICE
from ..records.steps import Flag, Purpose, Shape, label_of
from .tape import LEAD_IN, PHASE_BITS, PHASE_MASK, Piece, Point, phase_of

_P = len(PHASES)
_STEP = struct.Struct(f"<Iff{_P}f{_P}fffIIIff12x")
_POINT = struct.Struct("<IIIIIfffBBBB")
_NO_TAIL, _NO_SPANS = [0.0] * _P, [0, 0, 0.0, 0.0]
# Collectives of one step past this many stay in the phases around them.
MAX_POINTS = 4096
# A callback quicker than this is not worth a name in the record.
MIN_SPAN_MS = 0.25
MAX_LABELS = 1024


class Fold:
    def __init__(self, names: list[str]) -> None:
        self.steps = 0
        self.new_labels: dict[int, str] = {}
        self._names = names
        self._labels: dict[str, int] = {}
        self._rows: list[bytes] = []
        self._point_rows: list[bytes] = []
        self._met_at: dict[int, float] = {}  # by group: when its last symmetric collective ended
        self._reset()

    def take(self) -> tuple[bytes, bytes]:
        """The STEP and POINT rows made since the last call."""
        taken = b"".join(self._rows), b"".join(self._point_rows)
        self._rows, self._point_rows = [], []
        return taken

    def add(self, piece: Piece) -> None:
        phases, marks = self._phases, iter(piece.marks)
        start = next(marks)
        entries: list[Any] = _with_pauses(piece) if piece.pauses else piece.entries
        for entry, end in zip(entries, marks):  # noqa: B905
            if type(entry) is int and entry <= PHASE_MASK:
                phases[entry] += (end - start) * 1000
            elif type(entry) is Point:
                self._add_point(entry, start, end)
            else:
                slot, paused_ms = entry if type(entry) is tuple else (entry, 0.0)
                self._add_slot(slot, paused_ms, (end - start) * 1000)
            start = end
        if piece.ends_step:
            self._close(piece)

    def _add_slot(self, slot: int, paused_ms: float, ms: float) -> None:
        phase = slot & PHASE_MASK
        self._phases[phase] += ms
        if slot > PHASE_MASK:
            self._spans[slot] = self._spans.get(slot, 0.0) + ms
        if paused_ms:
            self._gc[phase] = self._gc.get(phase, 0.0) + min(paused_ms, ms)

    def _reset(self) -> None:
        self._phases = [0.0] * (_P + 1)  # the last is LEAD_IN
        self._spans: dict[int, float] = {}
        self._gc: dict[int, float] = {}
        self._points: dict[Point, list[float]] = {}  # ms, arrival in ms, end
        self._excess: dict[int, Point] = {}  # by phase
        # At the step's last meeting of most ranks: their number, the time, and the phases and pauses so far.
        self._meeting: tuple[int, float, list[float], float] | None = None

    def _add_point(self, point: Point, start: float, end: float) -> None:
        if not point.blocked:
            self._phases[point.phase] += (end - start) * 1000
            return
        if point.shape == Shape.SYMMETRIC and (not self._meeting or point.members >= self._meeting[0]):
            self._meeting = point.members, end, self._phases[:], sum(self._gc.values())
        arrival_ms = (start - self._met_at.get(point.group, math.nan)) * 1000
        if point.shape == Shape.SYMMETRIC:
            self._met_at[point.group] = end
        if len(self._points) >= MAX_POINTS and point not in self._points:
            stand_in = Point("", "further collectives", 0, 0, Shape.PAIR, Purpose.TRAINER, phase_of(point))
            point = self._excess.setdefault(point.phase, stand_in)
        sums = self._points.setdefault(point, [0.0, arrival_ms, end])
        sums[0] += (end - start) * 1000
        sums[2] = end

    def _close(self, piece: Piece) -> None:
        flags, phases, gc = piece.flags | Flag.PRESENT, self._phases, self._gc
        lead_in = OTHER if flags & Flag.NO_FORWARD else TO_DEVICE
        gc_ms, gc_tail, gc_phase, tail, met_at = 0.0, 0.0, 0, _NO_TAIL, math.inf
        if gc:
            gc_ms, gc_phase = sum(gc.values()), max(gc, key=gc.__getitem__)
            gc_phase = lead_in if gc_phase == LEAD_IN else gc_phase
        if self._meeting:
            flags |= Flag.MET
            _, met_at, head, gc_head = self._meeting
            tail, gc_tail = list(map(operator.sub, phases, head)), gc_ms - gc_head
            tail[lead_in] += tail.pop()
        phases[lead_in] += phases.pop()
        spans = self._slowest() if self._spans and max(self._spans.values()) >= MIN_SPAN_MS else _NO_SPANS
        self._rows.append(
            _STEP.pack(
                flags, piece.samples, piece.input_size, *phases, *tail, gc_ms, gc_tail, gc_phase, *spans
            )
        )
        for p, (ms, arrival_ms, end) in self._points.items():
            identity = self.steps, p.group, p.sequence, p.members, self._label(p.source)
            kind = p.shape, p.purpose, p.phase, end > met_at
            self._point_rows.append(_POINT.pack(*identity, p.bytes, ms, arrival_ms, *kind))
        self.steps += 1
        self._reset()

    def _slowest(self) -> list[float]:
        """The labels of the step's two slowest callbacks, and then their times."""
        fields = _NO_SPANS[:]
        for place, (slot, ms) in enumerate(sorted(self._spans.items(), key=lambda span: -span[1])[:2]):
            if ms >= MIN_SPAN_MS:
                fields[place], fields[place + 2] = self._label(self._names[slot >> PHASE_BITS]), ms
        return fields

    def _label(self, name: str) -> int:
        label = self._labels.get(name)
        if label is None:
            label = label_of(name)
            if len(self._labels) < MAX_LABELS:
                self._labels[name] = label
                self.new_labels[label] = name.encode(errors="replace").decode()
        return label


def _with_pauses(piece: Piece) -> list[Any]:
    """The entries, with each slot that a collection paused as a pair of it and the pause's milliseconds."""
    paused_ms: dict[int, float] = {}
    for index, seconds in piece.pauses:
        paused_ms[index] = paused_ms.get(index, 0.0) + seconds * 1000
    return [
        (entry, paused_ms[index]) if index in paused_ms and type(entry) is int else entry
        for index, entry in enumerate(piece.entries)
    ]
