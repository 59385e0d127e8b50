"""What the training thread writes down: a list of marks, each followed by what begins at it.

That is a slot or a `Point`. A slot is a phase in its low four bits and, above them, the number of a name.
"""

from dataclasses import dataclass, replace
from typing import Any

from msgspec import Struct

from ..records.phases import OTHER, PHASES
from ..records.steps import Purpose, Shape

PHASE_BITS = 4
PHASE_MASK = 2**PHASE_BITS - 1
# From the start of a step function to its call of the model: `to_device` if that call is seen, else `other`.
LEAD_IN = len(PHASES)


@dataclass(slots=True, eq=False)
class Point:
    """One rank's part in one collective. It may begin at several marks, such as its call and its wait."""

    name: str  # the operation, for explaining a hang
    source: str  # where in the code it comes from
    group: int
    members: int
    shape: int = Shape.SYMMETRIC
    purpose: int = Purpose.EXTRA
    phase: int = OTHER  # the phase around it
    sequence: int = 0
    bytes: int = 0
    blocked: bool = False  # until the rank is known to have waited in it, its time belongs to `phase`

    def again(self) -> "Point":
        return replace(self)


Entry = int | Point


class Piece(Struct, gc=False):
    """A step's tape, or part of it where the step is very long."""

    marks: list[Any]  # one more than `entries`; seconds, once the clock has read them
    entries: list[Entry]
    pauses: list[tuple[int, float]]  # garbage collections: the entry's index, and seconds
    ends_step: bool
    flags: int
    samples: int
    input_size: int


def phase_of(entry: Entry) -> int:
    phase = entry & PHASE_MASK if isinstance(entry, int) else entry.phase
    return OTHER if phase == LEAD_IN else phase
