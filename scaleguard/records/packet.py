"""What a rank sends to rank 0."""

from msgspec import field

from .facts import Counters, RankFacts, Record


class Status(Record, frozen=True):
    """Where a rank's training thread is right now."""

    step: int = 0  # counted from 1
    epoch: int = 0  # how many epochs the rank has run out of batches in
    phase: str = "other"
    collective: str | None = None
    group: int = 0
    enqueued: int | None = None  # collectives that the rank has started in the default group
    runs_ahead: bool = False  # its host does not block in collectives, as on a GPU
    idle_s: float = 0.0
    limit_s: float = 0.0  # idling for longer than this is unusual for the rank
    stack: tuple[str, ...] = ()  # sent only past the limit; innermost frame last
    finished: bool = False
    failed: bool = False  # it finished with an exception


class Fingerprints(Record, frozen=True):
    """Checksums of a rank's first batches, of their samples, and of the dataset's contents."""

    batches: tuple[int, ...] = ()
    samples: tuple[int, ...] = ()
    dataset: int | None = None


class Packet(Record, frozen=True):
    number: int = 0
    first_step: int = 0
    steps: bytes = b""  # consecutive STEP rows
    points: bytes = b""  # POINT rows
    labels: dict[int, str] = field(default_factory=dict)
    facts: RankFacts | None = None
    counters: Counters | None = None
    fingerprints: Fingerprints | None = None
    status: Status = field(default_factory=Status)
