"""How a rank's time went before its steps, and how its run ended."""

from collections.abc import Iterable

from .base import Record
from .stacks import Frame

SIGTERM, CUDA_ERROR = "SIGTERM", "a CUDA error"
# A rank with this ending is not the cause: it has only noticed that another one is gone.
LOST_PEER = "a lost connection to another rank"
# A killed process cannot record its ending, so a peer or a reader infers one of these: the process is gone,
# it has written nothing for long, or the records stop while the job may be going on.
DIED, SILENT, UNRECORDED = "a sudden death", "no sign of life", "no more records"
# In a run that has failed, these ranks had left without an exception, as by `sys.exit`.
LEFT = "leaving early"
# ScaleGuard itself has ended the job, under `on_hang="exit"`.
HUNG = "a hang"
EXIT_STATUS = "exit status"
MAX_ENDINGS = 8


class StackSeconds(Record, frozen=True):
    frames: tuple[Frame, ...]  # as in a `StackTime`
    seconds: float


class Launch(Record, frozen=True):
    """A rank's start-up times, from the start of its process or the end of its previous run to this run."""

    imports_s: float = 0.0
    setup_s: float = 0.0
    rendezvous_s: float = 0.0
    compiling_s: float = 0.0
    waiting_s: float = 0.0  # the part of `setup_s` that was spent in collectives
    unsampled_s: float = 0.0  # the part of `setup_s` before ScaleGuard began to sample stacks
    blocked_imports_s: float = 0.0  # the part of `imports_s` spent blocked, as on slow storage
    warmup_compiling_s: float = 0.0  # This lies in the first steps, and so after the start of the run.
    stacks: tuple[StackSeconds, ...] = ()  # the longest ones in set-up and warm-up
    cut_short: bool = False  # The run was to end after a few steps, so the start's share of it means nothing.

    @property
    def seconds(self) -> float:
        return self.imports_s + self.setup_s + self.rendezvous_s + self.compiling_s

    @property
    def own_s(self) -> float:
        """The time without the waiting for other ranks."""
        return self.seconds - self.rendezvous_s - self.waiting_s


class Ending(Record, frozen=True):
    """Ranks that left training in the same unplanned way."""

    how: str  # one of the constants above, or the class of an exception
    ranks: tuple[int, ...]  # empty where they are not known
    step: int  # counted from 1, or 0 where it is not known


def by_likely_cause(endings: Iterable[Ending]) -> tuple[Ending, ...]:
    """The likeliest cause first, and one ending of each kind. `endings` are in the order that they were seen.

    Once a rank has raised or died, a launcher ends the others. So only the first death counts, and it is the
    cause only if no exception was seen before it.
    """
    kinds: dict[str, Ending] = {}
    for new in endings:
        old = kinds.setdefault(new.how, new)
        if new.how != DIED:
            ranks = tuple(sorted({*old.ranks, *new.ranks}))
            kinds[new.how] = Ending(how=new.how, ranks=ranks, step=min(old.step, new.step))

    first = next((how for how in kinds if how not in (LOST_PEER, LEFT)), None)

    def lateness(ending: Ending) -> tuple[int, int]:
        order = {HUNG: -1, DIED: 2, SIGTERM: 1, SILENT: 2, LOST_PEER: 3, UNRECORDED: 4, LEFT: 5}
        return -1 if ending.how == first == DIED else order.get(ending.how, 0), ending.step

    return tuple(sorted(kinds.values(), key=lateness)[:MAX_ENDINGS])
