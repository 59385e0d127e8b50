"""Runs every case, and its fixed job if it has one, then prints the confusion table and the cost errors."""

import argparse
import statistics
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.benchmarks.accuracy.cases import ANY, Case, all_cases
from tests.support.hosts import why_no_hosts
from tests.support.jobs import run_job

MIN_RIGHT, MAX_MEDIAN_POINTS, MAX_WORST_POINTS = 0.98, 5, 10


@dataclass
class Outcome:
    case: Case
    said: str
    right: bool
    error_points: float | None


def run(job):
    with tempfile.TemporaryDirectory() as folder:
        return run_job(job, Path(folder))


def step_ms(result):
    """By the job's own clock."""
    return statistics.mean(rank.step_ms for rank in result.ranks)


def judge(case):
    result = run(case.job)
    first = result.serious[0] if result.serious else None
    # A warning that was said during the run counts, even if the final report takes it back.
    said = first.rule if first else "a passing warning" if result.warnings() else "healthy"
    right, error, costs = said == case.rule, None, ""
    if right and first:
        right = case.ranks in (ANY, tuple(first.ranks)) and first.phase == case.phase
        right &= case.second in (None, *((f.rule, tuple(f.ranks)) for f in result.serious[1:]))
        if case.fixed and first.cost is not None:
            gain = 1 - step_ms(run(case.fixed)) / (step_ms(result) * case.work)
            error, costs = 100 * (first.cost - gain), f"cost {first.cost:4.0%}, gain {gain:4.0%}"
    found = "; ".join(f"{f.rule} {f.ranks} {f.phase}" for f in result.serious) or said
    job = f"{case.job.trainer} x{case.job.world_size}"
    print(f"{'ok   ' if right else 'WRONG'} {case.name:42} {job:21} {costs:21} {found}", flush=True)
    if not right:
        print(result.output[0])
    return Outcome(case, said, right, error)


def summarise(outcomes):
    print(f"\n{'planted':30} {'jobs':>4} {'right':>5}  first finding")
    for rule in sorted({outcome.case.rule for outcome in outcomes}):
        row = [outcome for outcome in outcomes if outcome.case.rule == rule]
        said = ", ".join(f"{name} {count}" for name, count in Counter(o.said for o in row).most_common())
        print(f"{rule:30} {len(row):4} {sum(o.right for o in row):5}  {said}")
    faulty = [outcome.right for outcome in outcomes if outcome.case.rule != "healthy"]
    alarms = [not outcome.right for outcome in outcomes if outcome.case.rule == "healthy"]
    errors = [abs(outcome.error_points) for outcome in outcomes if outcome.error_points is not None] or [0]
    print(f"\nFaulty jobs with the right rule, ranks and phase first: {sum(faulty)} of {len(faulty)}")
    print(f"Healthy jobs with a warning: {sum(alarms)} of {len(alarms)}")
    print(
        f"Cost against measured gain, {len(errors)} jobs: "
        f"median {statistics.median(errors):.1f} points, worst {max(errors):.1f}"
    )
    priced = statistics.median(errors) <= MAX_MEDIAN_POINTS and max(errors) <= MAX_WORST_POINTS
    return sum(faulty) >= MIN_RIGHT * len(faulty) and not any(alarms) and priced


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="*", help="run the cases whose name or rule holds one of these")
    options = parser.parse_args()
    cases = all_cases(options.seed)
    if options.only:
        cases = [case for case in cases if any(word in f"{case.name} {case.rule}" for word in options.only)]
    if why := why_no_hosts():
        print(f"Leaving out the jobs on shaped links: {why}")
        cases = [case for case in cases if case.job.rates is None]
    sys.exit(0 if summarise([judge(case) for case in cases]) else 1)


if __name__ == "__main__":
    main()
