"""What the training thread writes down: a list of times, each followed by the entry that begins then.

An entry is a slot or a `Call`. A slot holds a phase in its low four bits, and above them the number of a
callback's name.
"""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from ...records.phases import BACKWARD, BEFORE_FORWARD, CHECKPOINT, OPTIMIZER, OTHER, PHASES, VALIDATION
from ...records.steps import Purpose, Shape

PHASE_BITS = 4
PHASE_MASK = 2**PHASE_BITS - 1
# This is validation that is inferred from the model's eval mode. It ends as soon as training resumes.
UNMARKED_VALIDATION = len(PHASES) + 1
# A wait for a core or a garbage collection may last this long, however short the steps are.
PASSING_PAUSE_S = 0.25
_SHOWN_AS = {BEFORE_FORWARD: OTHER, UNMARKED_VALIDATION: VALIDATION}


@dataclass(slots=True, eq=False)
class Call:
    """One rank's part in one collective. It is on the tape whenever the rank is blocked on it."""

    name: str  # the operation, for explaining a hang
    source: str  # where in the code it comes from
    group: int
    members: int  # how many ranks take part
    shape: int = Shape.SYMMETRIC
    purpose: int = Purpose.EXTRA
    phase: int = OTHER  # the phase around it
    sequence: int = 0  # equal on all those ranks
    bytes: int = 0
    received: int = 0  # the bytes that an all-to-all brings this rank
    awaited: bool = False
    batch: "Call | None" = None  # Where several are launched and awaited together, this one has their time.
    # DDP copies the gradients back while it waits for them, which on a GPU takes at least this long.
    copies_s: float = 0.0
    only_launches: bool = False  # The host does not wait in it, so time at the host's pace is local work.


Entry = int | Call


class TapePart(Struct, gc=False):
    """The tape of one step, or a part of it where the step is very long."""

    times: list[float]  # in seconds on the host's clock; there is one more than there are entries
    entries: list[Entry]
    flags: int
    # These are the trainer's step, the samples, the input size and then the further columns. They are None
    # until the step's last part.
    values: list[float] | None


def phase_of(entry: Entry) -> int:
    phase = entry & PHASE_MASK if isinstance(entry, int) else entry.phase
    return _SHOWN_AS.get(phase, phase)


def end_of_training(tape: list[Any], next_fetch: int | None) -> int:
    """The place on a run's last tape where training ended and other work began.

    Validation and checkpoints still belong to the step, and so do the pauses between them that are shorter
    than the step itself or than `PASSING_PAUSE_S`.
    """
    trained = [at + 2 for at in range(0, len(tape) - 2, 2) if tape[at + 1] in (BACKWARD, OPTIMIZER)]
    end = max(trained, default=0) if next_fetch is None else next_fetch
    longest_pause_s = max(tape[end] - tape[0], PASSING_PAUSE_S)
    for at in range(end, len(tape) - 2, 2):
        if type(tape[at + 1]) is int and phase_of(tape[at + 1]) in (VALIDATION, CHECKPOINT):
            end = at + 2
        elif tape[at + 2] - tape[end] > longest_pause_s:
            break
    return end
