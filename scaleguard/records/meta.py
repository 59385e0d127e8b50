"""A run's metadata: `run.json`, typed. With the step records it is all that a diagnosis needs."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct, field

from .facts import Counters, Duplicates, RankFacts
from .launch import Ending, Launch
from .lineage import Progress
from .packet import Stall
from .report import FORMAT, Finding, Work
from .stacks import Profile
from .steps import CORE_COLUMNS, Column
from .weights import Replicas

MAX_WORLD_SIZE, MAX_COLUMNS = 65_536, 256
DEFAULT_WARMUP_STEPS = 5
DEFAULT_OUTPUT_DIR = "scaleguard_logs"


class EarlierRun(Struct, frozen=True, kw_only=True):
    """What a report needs of another run, so that this one's folder can be read without it."""

    name: str  # of its folder
    script: str = ""
    world_size: int
    work: Work
    phases_ms: dict[str, float]  # means over the ranks
    peak_ms: dict[str, float]  # of the rank with the most in each phase
    samples_per_s: float = 0.0  # without repeated samples; 0 where it is unknown
    hosts: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()  # the settings that differ now, as in "torch: 2.4, now 2.5"


class Baseline(Struct, frozen=True, kw_only=True):
    named: bool = False  # the user chose it
    runs: tuple[EarlierRun, ...] = ()  # newest first
    smaller: tuple[EarlierRun, ...] = ()  # the same script and model on fewer ranks, newest first


class RunMeta(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    world_size: Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)]
    name: str = ""  # as the user gave it
    started: str = ""  # ISO 8601, UTC
    began_at: float = 0.0  # when the first step began, in seconds since 1970; 0 where that is not known
    heard_at: float = 0.0  # when rank 0 last published, in seconds since 1970; 0 where that is not known
    script: str = ""  # the file name of the program that trained
    # In the file, a killed run stays "running". `storage.fate` finds that out as the run is read.
    state: Annotated[str, Meta(pattern="^(running|finished|failed)$")] = "running"
    warmup_steps: Annotated[int, Meta(ge=0)] = DEFAULT_WARMUP_STEPS
    ignore: tuple[str, ...] = ()
    thresholds: dict[str, float] = field(default_factory=dict)
    flops_per_step: float | None = None  # This and `peak_flops` are the user's options of those names.
    peak_flops: float | None = None
    columns: Annotated[tuple[Column, ...], Meta(max_length=MAX_COLUMNS)] = CORE_COLUMNS  # of the step records
    ranks: dict[int, RankFacts] = field(default_factory=dict)
    absent: tuple[int, ...] = ()  # ranks that never answered while the others trained
    counters: dict[int, Counters] = field(default_factory=dict)
    duplicates: Duplicates = field(default_factory=Duplicates)
    replicas: Replicas = field(default_factory=Replicas)
    labels: dict[int, str] = field(default_factory=dict)  # names of callbacks and of collectives' sources
    baseline: Baseline | None = None
    lost_steps: dict[int, int] = field(default_factory=dict)  # by rank: those that never reached rank 0
    profiles: Mapping[int, Profile] = field(default_factory=dict)  # stored only for ranks that reports use
    # A large job keeps only the start-up times of rank 0 and of the ranks that took longest or shortest.
    launches: dict[int, Launch] = field(default_factory=dict)
    elapsed_s: float = 0.0  # on rank 0, since the run began
    progress: Progress = field(default_factory=Progress)
    endings: tuple[Ending, ...] = ()
    stalls: tuple[Stall, ...] = ()
    # These findings cannot be recomputed: those of the user's own rules, and short faults that have ended.
    recorded: tuple[Finding, ...] = ()

    @property
    def is_live(self) -> bool:
        """Whether the run is still going, as far as is known."""
        return self.state == "running" and not self.endings

    @property
    def open_stall(self) -> Stall | None:
        """The last stall, if progress has not resumed since."""
        return self.stalls[-1] if self.stalls and self.stalls[-1].resumed_after_s is None else None

    @property
    def host_by_rank(self) -> dict[int, str]:
        return {rank: facts.host for rank, facts in self.ranks.items()}
