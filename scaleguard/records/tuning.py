"""The result of `scaleguard tune`."""

from msgspec import Struct, field

from .report import RESULT_FORMAT, Finding

Value = bool | int | float
Settings = dict[str, Value]


def value_text(value: Value) -> str:
    return str(value).lower()


def settings_text(settings: Settings) -> str:
    return ", ".join(f"{name}={value_text(value)}" for name, value in settings.items())


class Tried(Struct, frozen=True, kw_only=True):
    """One change, measured against the job with the winners before it."""

    change: str
    settings: Settings
    why: str  # the evidence that it was tried on
    changes_numbers: bool = False
    # These are None where fewer than two pairs of runs were completed. The interval is one of 95%.
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    pairs: int = 0
    kept: bool = False
    reason: str


class Edit(Struct, frozen=True, kw_only=True):
    """What to write in the script for one setting."""

    change: str
    text: str
    place: str = ""  # a file and line, where they are known
    note: str = ""
    changes_numbers: bool = False


class Tuning(Struct, frozen=True, kw_only=True):
    """The result of `scaleguard tune`. The speed-up and its bounds are of all kept changes together, or 1."""

    format: int = RESULT_FORMAT
    verdict: str
    speedup: float = 1.0
    speedup_low: float = 1.0
    speedup_high: float = 1.0
    confirmed: bool = False  # The figures come from fresh runs, and not from those that chose the winners.
    pairs: int = 0  # of those fresh runs
    world_size: int
    steps: int  # that a run measured
    step_ms: float  # of the unchanged command
    settings: Settings = field(default_factory=dict)
    datasets: list[str] = field(default_factory=list)  # the classes whose loaders the trials have changed
    edits: list[Edit] = field(default_factory=list)
    trials: list[Tried] = field(default_factory=list)
    promising: list[Edit] = field(default_factory=list)  # changes to the numbers that were not asked for
    findings: list[Finding] = field(default_factory=list)  # what is still wrong with the winners applied
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False
    runs: int = 0
    seconds: float = 0.0
    folder: str = ""


def speedup_text(speedup: float, low: float, high: float) -> str:
    return f"{speedup:.2f} times as fast (95% interval {low:.2f} to {high:.2f})"
