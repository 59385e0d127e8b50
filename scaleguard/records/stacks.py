"""Where a rank's time goes in the code. These records hold names and line numbers, never values."""

import os

from .base import Record
from .phases import PHASES

# Two extra phase indices: for samples from loader workers, and for those of other threads that held the GIL.
WORKERS, RIVALS = len(PHASES), len(PHASES) + 1
# In a stack that is kept as text, the user's own frames begin with this.
OWN_MARK = "> "


class Frame(Record, frozen=True):
    function: str
    file: str
    line: int
    own: bool = True  # It is the user's code, and no library's.

    def __str__(self) -> str:
        return f"{self.function} ({os.path.basename(self.file)}:{self.line})"


class StackTime(Record, frozen=True, array_like=True):
    """The samples of one stack in one phase."""

    phase: int
    # These index `Profile.frames`: the user's frames, outermost first, and last any library's innermost one.
    # They are empty where the Python code had finished by the time that the sampler got the GIL.
    frames: tuple[int, ...]
    ms: float
    samples: int
    in_python: int  # of the samples: those that had to wait for the GIL
    interrupted: int  # of those: the ones that took the GIL from this very stack
    running: int  # of the other samples: those that were seen on a core
    blocked: int  # and those that were seen asleep


class Period(Record, frozen=True, array_like=True):
    first_step: int  # counted from 1
    steps: int
    stacks: tuple[StackTime, ...]


class Profile(Record, frozen=True):
    """A rank's stack samples since warm-up. Old periods are longer than recent ones."""

    frames: tuple[Frame, ...] = ()
    periods: tuple[Period, ...] = ()
