"""What shows which job a run is an attempt of, and how far it has got."""

from msgspec import Struct

from .base import Record
from .report import FORMAT

# On rank 0, this extra column holds how far the step advanced the job's step count.
COUNTED = "counted"


class Mark(Record, frozen=True):
    """The weights that a checkpoint holds."""

    counted: int  # since the run began
    weights: int  # a checksum of a few values


class Lineage(Struct, frozen=True, kw_only=True):
    """`lineage.json`. The job's count is one that a checkpoint keeps: the trainer's, or the optimizer's."""

    format: int = FORMAT
    command: int | None = None  # a short checksum of the arguments, without those that ask to resume
    # These are in seconds since 1970. `launched` is torchrun's start or else the process's own, and is known
    # only in the first run of a script.
    process_started: float | None = None
    launched: float | None = None
    first_count: int | None = None  # before the run's first step
    first_weights: int | None = None  # as in a `Mark`
    first_rate: float | None = None  # the learning rate of the first update
    marks: tuple[Mark, ...] = ()  # of the latest checkpoints


class Progress(Record, frozen=True):
    """Sums over rank 0's steps, warm-up included."""

    steps: int = 0  # how many of the recorded steps the sums cover
    counted: int = 0
    seconds: float = 0.0
    checkpoint_s: float = 0.0
    stalled_s: float = 0.0  # in hangs that ended by themselves
    saves: int = 0
    longest_save_s: float = 0.0
    last_save: int = 0  # `counted` after the step that held it
    points: tuple[tuple[int, float], ...] = ()  # some earlier values of `counted` and `working_s`

    @property
    def working_s(self) -> float:
        return max(self.seconds - self.checkpoint_s - self.stalled_s, 0.0)
