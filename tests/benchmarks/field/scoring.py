"""Holds what ScaleGuard said of a trial against the stopwatch, the count of samples and the planted fault."""

import itertools
import re
import statistics
from dataclasses import dataclass

from tests.support.jobs import WARMUP_STEPS

# The rules that name each planted fault. With two hosts, only the pair can be named for a slow link.
RULES = {
    "rank": {"straggler"},
    "function": {"straggler"},
    "loader": {"input-bound"},
    "link": {"slow-link", "communication-bound"},
    "leak": {"memory-growth"},
    "hang": {"hang"},
}
FUNCTIONS = {"rank": None, "function": "rebuild_index", "loader": "read_remote_file", "hang": "wait_for_lock"}
MIN_RIGHT, MAX_POINTS = 0.95, 10


@dataclass
class Score:
    name: str
    said: str
    false_warnings: list[str]
    right: bool | None = None  # None where nothing was planted
    code_is_right: bool | None = None
    same_weights: bool | None = None
    step_error: float | None = None  # as a share of the stopwatch's figure
    samples_error: float | None = None  # None also where ScaleGuard says that it does not know
    price_points: float | None = None  # against the planted time, as clocked in the same run
    paired_points: float | None = None  # against other runs, of the job without the fault
    is_called_healthy: bool | None = None

    def __str__(self):
        wrong = self.false_warnings or False in (self.right, self.code_is_right, self.same_weights)
        figures = [
            f"{label} {value:+.1{unit}}"
            for label, value, unit in (
                ("step", self.step_error, "%"),
                ("samples", self.samples_error, "%"),
                ("price", self.price_points, "f"),
                ("paired", self.paired_points, "f"),
            )
            if value is not None
        ]
        notes = [f"FALSE: {rule}" for rule in self.false_warnings]
        notes += ["WRONG CODE"] * (self.code_is_right is False) + ["OTHER WEIGHTS"] * (
            self.same_weights is False
        )
        said = "; ".join([self.said, *notes])
        return f"{'WRONG' if wrong else 'ok':5} {self.name:33} {', '.join(figures):42} {said}"


def warnings_of(outcome):
    """Every rule that warned, also where the final report takes it back, and ScaleGuard's own faults."""
    live = re.findall(r"ScaleGuard (?:warning|critical) \[([\w-]+)\]", outcome.output)
    own = ["a fault of ScaleGuard's own"] * ("Training is not affected" in outcome.output)
    return {*live, *(finding["rule"] for finding in outcome.findings), *own}


def score(outcome, bare, sound_step_s, proven=frozenset()):
    """`bare` is the same job with no fault and no ScaleGuard. `proven` are the faults that it has anyway."""
    trial, report = outcome.trial, outcome.report
    if not report or not (outcome.ranks or trial.fault == "hang"):
        return Score(trial.name, "the job failed, or left no report", [], right=False)
    expected = RULES.get(trial.fault, set())
    if outcome.ranks:
        proven |= {one["rule"] for one in outcome.findings if _is_on_the_stopwatch(outcome, one)}
    said = ", ".join(f"{one['rule']} {one['ranks']}" for one in outcome.findings) or report["verdict"][:90]
    result = Score(trial.name, said, sorted(warnings_of(outcome) - expected - proven))
    if outcome.ranks:
        if trial.epochs == bare.trial.epochs:
            result.same_weights = outcome.weights == bare.weights
        result.step_error = report["step_ms"] / 1000 / outcome.step_s - 1
        if report["samples_per_s"] is not None:
            result.samples_error = report["samples_per_s"] / outcome.samples_per_s - 1
    if not expected:
        result.is_called_healthy = report["healthy"] is True
        return result
    first = next((one for one in outcome.findings if one["rule"] not in proven - expected), None)
    result.right = bool(first) and first["rule"] in expected and first["ranks"] in _culprits(trial)
    if result.right and trial.fault in FUNCTIONS:
        result.code_is_right = (
            next((code["function"] for code in first["code"]), None) == FUNCTIONS[trial.fault]
        )
    if result.right and first["cost"] is not None and trial.fault in ("function", "loader"):
        waits_anyway = trial.fault == "loader" and "input-bound" in proven
        if not waits_anyway:
            result.price_points = 100 * (first["cost"] - outcome.planted_s / outcome.step_s)
    elif result.right and first["cost"] is not None:
        result.paired_points = 100 * (first["cost"] - (1 - sound_step_s / outcome.step_s))
    return result


def _is_on_the_stopwatch(outcome, finding):
    """Whether this is a slow start, a slowdown or a rank that its leak slows, which really happened."""
    observed = outcome.ranks[0]
    began = [step[0] for step in observed["steps"]]
    if finding["rule"] == "slow-start":
        start_s = began[1] - observed["launched"]
        return start_s >= max(10, 0.3 * (observed["ended"] - observed["launched"]))
    if finding["rule"] == "straggler" and outcome.trial.fault == "leak":
        leaking, other = (outcome.cpu_s(rank) for rank in (outcome.trial.rank, 1 - outcome.trial.rank))
        return finding["ranks"] == [outcome.trial.rank] and leaking - other >= 0.1 * outcome.step_s
    if finding["rule"] != "slowdown" or not (since := finding["since_step"]):
        return False
    took = [later - earlier for earlier, later in itertools.pairwise(began)]
    before, after = took[WARMUP_STEPS:since], took[since : finding["until_step"]]
    return bool(before and after) and statistics.median(after) > 1.1 * statistics.median(before)


def _culprits(trial):
    if trial.world_size == 1:
        return [], [0]
    return ([],) if trial.rank is None else ([trial.rank],)


def summarise(scores):
    """Print the totals, and return whether they are good enough."""

    def known(name):
        return [value for one in scores if (value := getattr(one, name)) is not None]

    print()
    for label, name in (
        ("Faults with the right cause and rank first", "right"),
        ("The guilty function first, and none for a slow machine", "code_is_right"),
        ("The same weights as without ScaleGuard", "same_weights"),
        ("Jobs without a planted fault that are called Healthy", "is_called_healthy"),
    ):
        print(f"{label}: {sum(known(name))} of {len(known(name))}")
    alarmed = sum(bool(one.false_warnings) for one in scores)
    print(f"Jobs with a false warning: {alarmed} of {len(scores)}")
    for label, name, unit in (
        ("Step time against the stopwatch", "step_error", "%"),
        ("Samples a second against the count", "samples_error", "%"),
        ("Price of a function or loader against the stopwatch, in points", "price_points", "f"),
        ("Price of a rank or link against the job without it, in points", "paired_points", "f"),
    ):
        if errors := [abs(error) for error in known(name)]:
            median, worst = statistics.median(errors), max(errors)
            print(f"{label}, {len(errors)} jobs: median {median:.1{unit}}, worst {worst:.1{unit}}")
    is_priced = all(abs(points) <= MAX_POINTS for points in known("price_points") + known("paired_points"))
    is_right = sum(known("right")) >= MIN_RIGHT * len(known("right"))
    return is_right and is_priced and not alarmed and all(known("same_weights"))
