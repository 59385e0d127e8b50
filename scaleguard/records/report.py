"""The result that users get: `report.json`, typed."""

from typing import Any, Literal

from msgspec import Struct, field

from . import wording
from .splitting import Role

# This numbers the layout of a run folder, report.json included.
FORMAT = 3
# Comparisons, forecasts, traces and views carry this number.
RESULT_FORMAT = 1

Severity = Literal["info", "warning", "critical"]
Bound = Literal["at least", "at most"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
# The name of the rule for hangs, which are detected, logged and drawn apart from other findings.
HANG = "hang"


class Code(Struct, frozen=True, kw_only=True):
    """A function that a finding's time goes into."""

    function: str
    file: str
    line: int  # the one that was seen most often
    share: float  # of the time that the finding is about
    own: bool = True  # It is the user's code, and no library's.
    activity: Literal["computing", "blocked"] | None = None  # None where it could not be told


class FunctionTime(Struct, frozen=True, kw_only=True):
    """What one function takes of a phase, in a mean step."""

    phase: str
    function: str
    file: str
    line: int
    ms: float  # on `Report.function_ranks`
    peers_ms: float | None = None  # on the other ranks, where `function_ranks` are culprits


class Finding(Struct, frozen=True, kw_only=True):
    """One cause of lost time, or one mistake in the setup."""

    rule: str
    severity: Severity
    ranks: list[int] = field(default_factory=list)  # the culprits; empty when the whole job is at fault
    phase: str | None = None
    cost: float | None = None  # the share of wall time that the fix would win back
    cost_low: float | None = None  # With `cost_high`, this is a 95% interval for `cost`.
    cost_high: float | None = None
    cost_bound: Bound | None = None  # set where `cost` is only a bound
    # This is set for a fault too recent to matter over the whole run. `cost` is then its current cost.
    cost_over_run: float | None = None
    since_step: int | None = None  # counted from 1, as `Report.steps` is
    until_step: int | None = None  # None while it lasts
    message: str
    evidence: dict[str, Any] = field(default_factory=dict)
    fix: str
    code: list[Code] = field(default_factory=list)  # the functions at fault, the user's own first
    explained_by: int | None = None  # for a change whose cause is known: that cause's index in the findings

    @property
    def is_hang(self) -> bool:
        """Whether it is about a hang, ongoing or over."""
        return self.rule == HANG

    @property
    def stands(self) -> bool:
        """Whether it is a warning or worse, and has not ended."""
        return self.severity != "info" and not self.until_step

    @property
    def subject(self) -> str:
        """Such as "straggler on rank 1, in backward"."""
        ranks = f" on {wording.ranks(self.ranks)}" if self.ranks else ""
        return self.rule + ranks + (f", in {self.phase}" if self.phase else "")

    @property
    def headline(self) -> str:
        """One line, such as "straggler on rank 1, in backward, costs 45% of the run"."""
        text = self._hang_subject if self.is_hang else self.subject
        if self.cost is not None:
            share = wording.price(self.cost, self.cost_low, self.cost_high, self.cost_bound)
            of = "of the run" if self.cost_over_run is None else f"since step {self.since_step or 1:,}"
            text += f"{',' if self.phase else ''} {'cost' if self.until_step else 'costs'} {share} {of}"
        return f"{text}, until step {self.until_step:,}" if self.until_step else text

    @property
    def _hang_subject(self) -> str:
        """Such as "hang on rank 1 (node-b), in data, at read (data.py:9)"."""
        hosts, line = self.evidence.get("hosts"), self.evidence.get("line")
        where = f" ({wording.listed(map(str, hosts))})" if hosts and isinstance(hosts, list) else ""
        who = f" on {wording.ranks(self.ranks)}" if self.ranks else " of the whole job" * bool(where)
        parts = [self.rule + who + where, self.phase and f"in {self.phase}", line and f"at {line}"]
        return ", ".join(filter(None, parts))


class Alert(Struct, frozen=True):
    """A change in a warning or a critical finding, while the run goes on."""

    # "opened", "worsened", "ended" (the fault is over) or "withdrawn" (the evidence no longer supports it)
    event: Literal["opened", "worsened", "ended", "withdrawn"]
    finding: Finding  # as it was last reported

    @property
    def closes(self) -> bool:
        """Whether the finding has ended or was withdrawn."""
        return self.event in ("ended", "withdrawn")

    @property
    def summary(self) -> str:
        """One sentence, such as "Over: straggler on rank 1, in backward, until step 420."."""
        finding = self.finding
        if self.event == "withdrawn":
            return f"Withdrawn: {finding.subject}. The evidence no longer supports a warning."
        opening = {"opened": finding.severity.capitalize(), "worsened": "Worse", "ended": "Over"}[self.event]
        return f"{opening}: {finding.headline}."


class RankReport(Struct, frozen=True, kw_only=True, gc=False):  # `Record` explains gc=False.
    """One rank's means per step. A rank that sent nothing has no host, and None for every phase."""

    rank: int
    host: str | None
    phases_ms: dict[str, float | None]
    steps: int = 0
    samples_per_s: float | None = None
    host_phases_ms: dict[str, float] | None = None  # on a GPU, where `phases_ms` is the device's time


class GroupReport(Struct, frozen=True, kw_only=True):
    """One process group. Its figures are those of a mean member in a mean step."""

    ranks: list[int]
    role: Role  # data, tensor, pipeline, expert, context or other
    calls: float  # A send and a receive count as one each.
    bytes: float  # For each call this is the larger of its input and its output.
    comm_ms: float | None
    wait_ms: float | None


class RoleReport(Struct, frozen=True, kw_only=True):
    """All collectives of one role. Its figures are those of a mean rank in a mean step."""

    role: Role
    calls: float
    bytes: float
    comm_ms: float | None
    wait_ms: float | None


class MeshReport(Struct, frozen=True, kw_only=True):
    """How the job is laid out over its ranks."""

    sizes: dict[Role, int]  # the data-parallel replicas, and the parts of each kind that the model has
    replicas: list[list[int]]  # the ranks that hold one copy of the model, in the order of their stages
    stages: list[list[int]] = field(default_factory=list)  # the ranks of each stage of a pipeline

    @property
    def name(self) -> str:
        """Such as "data 4 x tensor 2". Experts are spread over the replicas, so they are not a factor."""
        factors = [f"{role} {size:,}" for role, size in self.sizes.items() if role != "expert"]
        experts = f", with experts over {self.sizes['expert']:,}" if "expert" in self.sizes else ""
        return " x ".join(factors) + experts


class Work(Struct, frozen=True, kw_only=True):
    """What one rank does in a step. Two runs' step times compare only where this is equal."""

    batch_size: float = 0.0  # of a full batch; 0 where it is unknown
    input_size: float = 0.0  # elements in the tensors of a batch of that size
    accumulation: int = 1  # steps for each optimizer step
    padding: float | None = None  # the share of the batches' tokens that their mask leaves out
    sample_tokens: float | None = None  # in a mean sample of the whole run, without its padding


class Report(Struct, frozen=True, kw_only=True):
    """The diagnosis of a run. `steps` counts all steps; the other figures leave out warm-up."""

    format: int = FORMAT
    name: str = ""  # as the user gave it
    verdict: str = ""
    healthy: bool | None = None  # None where too little was measured to say
    world_size: int
    steps: int
    warmup_steps: int = 0
    step_ms: float | None
    samples_per_s: float | None
    distinct_samples_per_s: float | None = None  # without samples that another rank or worker repeats
    samples_source: str | None = None  # where the count of samples comes from
    tokens_per_s: float | None = None
    parameters: int | None = None  # of the whole model
    model_flops_per_s: float | None = None  # of the whole job, without what is computed again to save memory
    mfu: float | None = None  # that figure over the peak of all devices
    flops_source: str | None = None  # where the FLOPs come from
    peak_source: str | None = None  # where the peak comes from
    bubble: float | None = None  # the share of a step in which a mean pipeline stage waits for the others
    # This estimates what `compare` would measure: the step with every rank at its peers' pace and no comm or
    # wait, over the real step.
    efficiency: float | None = None
    device_busy: float | None = None  # the share of time in which the GPUs compute, waiting in NCCL left out
    work: Work = field(default_factory=Work)
    gradient_bytes: int | None = None  # per reduction
    bandwidth_bits_per_s: float | None = None
    bandwidth_is_upper_bound: bool = False
    ranks: list[RankReport]
    mesh: MeshReport | None = None
    roles: list[RoleReport] = field(default_factory=list)
    groups: list[GroupReport] = field(default_factory=list)  # those that ran collectives after warm-up
    measured_in_full: float = 1.0  # the share of the steps that had their collectives timed and batch read
    findings: list[Finding]
    # This is the share of wall time that is lost for a reason that no finding names, as when ranks wait for
    # each other by chance. It is None where the run is too short to say.
    unexplained: float | None = None
    functions: list[FunctionTime] = field(default_factory=list)  # by phase, and then the largest first
    function_ranks: list[int] = field(default_factory=list)  # the culprits, or empty for all ranks
    # These are the parts of rank 0's wall time since its process started: imports, setup, rendezvous,
    # compiling, steps, validation, checkpoints, and end or unmeasured. A part that is not known is left out.
    wall_time_s: dict[str, float] = field(default_factory=dict)
    unmeasured: dict[str, str] = field(default_factory=dict)  # phase or figure -> why it is null
    applied: dict[str, str] = field(default_factory=dict)  # what `scaleguard run --apply` has set on rank 0
    notes: list[str] = field(default_factory=list)
    run_dir: str | None = None

    @property
    def problems(self) -> list[tuple[Finding, list[Finding]]]:
        """The findings that no other finding explains, each with the changes that it explains."""
        return [
            (finding, [change for change in self.findings if change.explained_by == index])
            for index, finding in enumerate(self.findings)
            if finding.explained_by is None
        ]
