"""The result of `scaleguard goodput`."""

from typing import Literal

from msgspec import Struct, field

from .report import RESULT_FORMAT

State = Literal["running", "finished", "failed", "killed", "hung"]
USEFUL = "useful"
# What the rest of the wall time goes into, with the words for each.
CAUSES = {
    "repeated": "repeated steps",
    "start_up": "start-up",
    "checkpoints": "checkpoints",
    "hangs": "hangs",
    "findings": "findings",
    "gaps": "gaps between attempts",
}


class AttemptReport(Struct, frozen=True, kw_only=True):
    """One run of the job. Its steps are those of the job's own count, and None where there is none."""

    run_dir: str
    state: State
    ending: str  # in words
    started: str  # ISO 8601, UTC
    start_s: float  # since the job began
    wall_s: float
    world_size: int
    steps: int
    first_step: int | None  # the step count that it resumed from
    last_step: int | None
    repeated_steps: int | None  # those of its steps that a later attempt had to redo
    seconds: dict[str, float]  # `wall_s`, as useful or by cause
    faults: dict[str, str] = field(default_factory=dict)  # by host: what it was blamed for


class CheckpointAdvice(Struct, frozen=True, kw_only=True):
    save_s: float  # for which one checkpoint holds training up
    between_failures_s: float
    interval_s: float  # of training between two checkpoints, as it is now
    best_interval_s: float
    best_interval_steps: int | None


class Goodput(Struct, frozen=True, kw_only=True):
    """What became of a job's wall time, over all its attempts."""

    format: int = RESULT_FORMAT
    name: str
    goodput: float | None  # `useful_s` over `wall_s`; an upper bound where the repeats are unknown
    wall_s: float
    useful_s: float
    repeated_steps: int | None
    lost_s: dict[str, float | None]  # by cause; None where it is unknown
    attempts: list[AttemptReport]
    suspect_hosts: list[str]  # those that were at fault in more than one attempt
    checkpoints: CheckpointAdvice | None = None
    notes: list[str] = field(default_factory=list)
