"""The result that users get: `report.json`, typed."""

from typing import Any, Literal

from msgspec import Struct, field

FORMAT = 1

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")


class Finding(Struct, frozen=True, kw_only=True):
    """One cause of lost time, or one mistake in the setup."""

    rule: str
    severity: Severity
    ranks: list[int] = field(default_factory=list)  # the culprits; empty when the whole job is at fault
    phase: str | None = None
    cost: float | None = None  # the share of wall time that the fix would win back
    message: str
    evidence: dict[str, Any] = field(default_factory=dict)
    fix: str


class RankReport(Struct, frozen=True, kw_only=True, gc=False):  # as for Record
    """One rank's means per step. A rank that sent nothing has no host, and None for every phase."""

    rank: int
    host: str | None
    phases_ms: dict[str, float | None]
    steps: int = 0
    samples_per_s: float | None = None


class Work(Struct, frozen=True, kw_only=True):
    """What one rank does in a step. Two runs' step times compare only where this is equal."""

    batch_size: float = 0.0  # of a full batch; 0 where it is unknown
    input_size: float = 0.0  # elements in the tensors of a batch of that size
    accumulation: int = 1  # steps for each optimizer step


class Report(Struct, frozen=True, kw_only=True):
    """The diagnosis of a run. `steps` counts all steps; the other figures leave out warm-up."""

    format: int = FORMAT
    verdict: str = ""
    healthy: bool | None = None  # None where too little was measured to say
    world_size: int
    steps: int
    warmup_steps: int = 0
    step_ms: float | None
    samples_per_s: float | None
    distinct_samples_per_s: float | None = None  # without samples that another rank or worker repeats
    efficiency: float | None = None  # an estimate: the share of the step that is neither comm nor wait
    work: Work = field(default_factory=Work)
    gradient_bytes: int | None = None  # per reduction
    bandwidth_bits_per_s: float | None = None
    bandwidth_is_upper_bound: bool = False
    ranks: list[RankReport]
    findings: list[Finding]
    unmeasured: dict[str, str] = field(default_factory=dict)  # phase or figure -> why it is null
    notes: list[str] = field(default_factory=list)
    run_dir: str | None = None
