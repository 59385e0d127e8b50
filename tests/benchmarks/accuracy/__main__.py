"""Runs every case, and its fixed job if it has one, then prints the confusion table and the cost errors."""

import argparse
import re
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
MIN_NAMED = 0.95


@dataclass
class Outcome:
    case: Case
    said: str
    right: bool
    error_points: float | None
    code_is_right: bool


def run(job, train, folder):
    folder.mkdir(parents=True)
    return run_job(job, folder, train)


def step_ms(result):
    """By the job's own clock."""
    return statistics.mean(rank.step_ms for rank in result.ranks)


def judge(case, folder):
    result = run(case.job, case.train, folder / "faulty")
    first = result.serious[0] if result.serious else None
    # A warning that was said during the run counts, even if the final report takes it back.
    warnings = [text for rank in range(case.job.world_size) for text in result.warnings(rank)]
    said = first.rule if first else "a passing warning" if warnings else "healthy"
    named = first.code[0].function if first and first.code else None
    if case.rule == "hang" and warnings:  # It has ended, so it is judged by what was said meanwhile.
        stuck = rf"\[hang\] .*? Rank {case.ranks[0]} \(.*?\) is stuck in its own code, in (\w+) "
        said, first, named = (
            ("hang", None, found[1]) if (found := re.search(stuck, warnings[0])) else (said, first, named)
        )
    right, error, costs = said == case.rule, None, ""
    if right and first:
        right = case.ranks in (ANY, tuple(first.ranks)) and first.phase == case.phase
        right &= case.second in (None, *((f.rule, tuple(f.ranks)) for f in result.serious[1:]))
        if case.fixed and first.cost is not None:
            gain = 1 - step_ms(run(case.fixed, case.train, folder / "fixed")) / (step_ms(result) * case.work)
            error, costs = 100 * (first.cost - gain), f"cost {first.cost:4.0%}, gain {gain:4.0%}"
    found = "; ".join(f"{f.rule} {f.ranks} {f.phase}" for f in result.serious) or said
    if not (code_is_right := case.code in (ANY, named)):
        found += f"; WRONG CODE: {named}"
    job = f"{case.job.trainer} x{case.job.world_size}"
    print(f"{'ok   ' if right else 'WRONG'} {case.name:42} {job:21} {costs:21} {found}", flush=True)
    if not (right and code_is_right):
        print(result.output[0])
    return Outcome(case, said, right, error, code_is_right)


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
    named = [outcome.code_is_right for outcome in outcomes if isinstance(outcome.case.code, str)]
    blamed = [not outcome.code_is_right for outcome in outcomes if outcome.case.code is None]
    print(f"Jobs with the guilty function named first: {sum(named)} of {len(named)}")
    print(f"Slow machines for which code was blamed: {sum(blamed)} of {len(blamed)}")
    coded = sum(named) >= MIN_NAMED * len(named) and not any(blamed)
    priced = statistics.median(errors) <= MAX_MEDIAN_POINTS and max(errors) <= MAX_WORST_POINTS
    return sum(faulty) >= MIN_RIGHT * len(faulty) and not any(alarms) and priced and coded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="*", help="run the cases whose name or rule holds one of these")
    parser.add_argument("--keep", type=Path, help="keep the run folders in this new folder")
    options = parser.parse_args()
    cases = all_cases(options.seed)
    if options.only:
        cases = [case for case in cases if any(word in f"{case.name} {case.rule}" for word in options.only)]
    if why := why_no_hosts():
        print(f"Leaving out the jobs on shaped links: {why}")
        cases = [case for case in cases if case.job.rates is None]
    with tempfile.TemporaryDirectory() as folder:
        outcomes = [judge(case, (options.keep or Path(folder)) / str(at)) for at, case in enumerate(cases)]
    sys.exit(0 if summarise(outcomes) else 1)


if __name__ == "__main__":
    main()
