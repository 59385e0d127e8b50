"""A comparison as users get it."""

from msgspec import Struct, field

from ..records.report import RESULT_FORMAT, Finding
from .differences import Difference

# The key in `loss` for time spent on samples that another rank or loader worker also trains on.
REPEATED = "repeated samples"


class ComparedRun(Struct, frozen=True, kw_only=True):
    """One run against the reference."""

    name: str  # as the user gave it, or else what differs, as in "4 ranks"
    run_dir: str
    world_size: int
    hosts: int
    steps: int
    step_ms: float
    batch_size: float | None  # per rank and step
    global_batch_size: float | None  # over all ranks, per optimizer step
    samples_per_s: float | None  # without repeated samples; None where the batch size is unknown
    processed_samples_per_s: float | None  # with them
    samples_source: str | None = None
    tokens_per_s: float | None = None
    padding: float | None = None  # the share of the batches' tokens
    speedup: float
    efficiency: float  # the speed-up over the ratio of the world sizes
    scaling: str  # "reference", "same size", "weak", "strong", "mixed" or "unknown"
    phases_ms: dict[str, float | None]  # means over the ranks
    # By phase, and for repeated samples: the share of this run's time that the reference does not spend on
    # the same samples. The shares add up to 1 - efficiency, and a gain is negative.
    loss: dict[str, float]
    cause: str | None = None  # of the largest loss; None where little is lost
    findings: list[Finding]
    usable: bool = True  # False for a run that is too short to measure, or that was cut off within a minute


class Comparison(Struct, frozen=True, kw_only=True):
    format: int = RESULT_FORMAT
    verdict: str
    scaling: str  # as in ComparedRun, for the runs as a whole
    basis: str = (
        "samples"  # what the speed-ups count: "samples", or where those are unknown "epochs" or "steps"
    )
    reference: int  # index in `runs` of the smallest usable run; of several, the first
    # These index the two runs that the verdict is about: the one it measures against, and then the other.
    pair: tuple[int, int] | None = None
    like_for_like: bool = True  # whether those two did the same kind of work
    runs: list[ComparedRun]  # in the order given
    differences: list[Difference]
    warnings: list[str]  # why the figures may mislead
    notes: list[str]
    failures: list[str] = field(default_factory=list)  # the limits that were asked for and missed

    @property
    def judged(self) -> list[ComparedRun]:
        """The runs that the verdict rests on."""
        return [self.runs[at] for at in judged_runs([run.usable for run in self.runs])]


def judged_runs(usable: list[bool]) -> list[int]:
    """The indices of the runs that a verdict rests on: the usable ones, unless those are fewer than two."""
    found = [at for at, is_usable in enumerate(usable) if is_usable]
    return found if len(found) > 1 else list(range(len(usable)))
