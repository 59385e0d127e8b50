"""Trains each library on one and two ranks, as it is and with each planted fault, and prints the score."""

import argparse
import math
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tests.benchmarks.field.libraries import LIBRARIES
from tests.benchmarks.field.long_run import long_run
from tests.benchmarks.field.processes import Forks
from tests.benchmarks.field.scoring import score, summarise, warnings_of
from tests.benchmarks.field.trials import Trial, run
from tests.support.hosts import MIN_BURST_BYTES, why_no_hosts

# A leak runs for at least this long, in epochs of 20 steps. A faster one would also make its rank slow.
LEAK_BYTES_PER_S, LEAK_S = 30e6, 8


def run_all(trials, results, forks):
    """Jobs of one rank run two at a time, each on its own core."""
    if all(trial.world_size > 1 for trial in trials):
        return [run(trial, results, forks) for trial in trials]
    with ThreadPoolExecutor(2) as pool:
        pairs = (trials[first : first + 2] for first in range(0, len(trials), 2))
        return [
            outcome for pair in pairs for outcome in pool.map(run, pair, [results] * 2, [forks] * 2, range(2))
        ]


def planted(job, bare, culprit):
    """Each fault about doubles the step that the stopwatch has measured for this job."""
    faults = [
        replace(job, fault="loader", amount=bare.step_s),
        replace(
            job,
            fault="leak",
            amount=LEAK_BYTES_PER_S * bare.step_s,
            rank=culprit,
            epochs=math.ceil(LEAK_S / (20 * bare.step_s)),
        ),
        replace(job, fault="hang", rank=culprit),
    ]
    if job.world_size > 1:
        faults += [
            replace(job, fault="rank", rank=1 - culprit),
            replace(job, fault="function", amount=bare.step_s, rank=culprit),
        ]
        if not why_no_hosts():
            # A link's burst fills up while the ranks compute, so small gradients need a slower link.
            size = bare.ranks[0]["gradient_bytes"]
            steps = 1.5 + min(MIN_BURST_BYTES / size, 1)
            faults.append(replace(job, fault="link", amount=8 * size / (steps * bare.step_s)))
    return faults


def is_borne_out(rule, as_it_is, fixed):
    """Whether the fix for a warning about the job as it stands shows that the job has that fault."""
    name = as_it_is.trial.name
    if not fixed.ranks:
        print(f"      {name}: the job fails with the fix for {rule}")
        return False
    if rule == "repeated-order":
        before, after = as_it_is.repeats_order, fixed.repeats_order
        print(f"      {name}: the epochs have the same order: {before}; after the fix: {after}")
        return before and not after
    whole = f"the whole step is {fixed.step_s / as_it_is.step_s:.2f} times as long"
    if rule == "unused-parameter-search":  # Without the search, DDP refuses a parameter that goes unused.
        print(f"      {name}: without the search, the weights are the same: ", end="")
        print(f"{fixed.weights == as_it_is.weights}; {whole}")
        return fixed.weights == as_it_is.weights
    # The machine's speed drifts between two runs by more than this gain, so each is its own yardstick.
    gain = 1 - (1 - as_it_is.loading_share) / (1 - fixed.loading_share)
    price = next(one["cost"] for one in as_it_is.report["findings"] if one["rule"] == rule)
    print(f"      {name}: {rule} was priced at {price:.0%}, and its fix won {gain:.0%}; {whole}")
    return gain >= price / 2 and rule not in warnings_of(fixed)


def proven_faults(as_it_is, results, forks):
    """A fault that costs about 10% is information in one run and a warning in the next."""
    job, mentioned = as_it_is.trial, {one["rule"] for one in as_it_is.report["findings"]}
    return frozenset(
        rule
        for rule in LIBRARIES[job.library].fixes
        if rule in mentioned and is_borne_out(rule, as_it_is, run(replace(job, fixed=rule), results, forks))
    )


def scores_of(job, results, forks, faults):
    if job.world_size > 1:
        # The bare job comes first, since imports from a cold disk would be a slow start.
        bare, as_it_is = run(replace(job, guarded=False), results, forks), run(job, results)
    else:
        as_it_is, bare = run_all([job, replace(job, guarded=False)], results, forks)
    if not bare.ranks:
        sys.exit(f"{job.name} fails without ScaleGuard:\n{bare.output[-3000:]}")
    proven = proven_faults(as_it_is, results, forks)
    culprit = list(LIBRARIES).index(job.library) % job.world_size
    trials = [trial for trial in planted(job, bare, culprit) if faults is None or trial.fault in faults]
    outcomes, sound = run_all(trials, results, forks), [as_it_is]
    if job.world_size > 1:  # The machine's speed drifts, so a price is held against the median of three runs.
        sound += [run(replace(job, repeat=repeat), results, forks) for repeat in (1, 2)]
    for outcome in [as_it_is, *outcomes]:
        result = score(outcome, bare, statistics.median(one.step_s for one in sound if one.ranks), proven)
        print(result, flush=True)
        yield result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=LIBRARIES, default=list(LIBRARIES), help="these libraries"
    )
    parser.add_argument("--ranks", nargs="+", type=int, choices=(1, 2), default=(2, 1), help="these sizes")
    parser.add_argument("--faults", nargs="*", help="of rank, function, loader, link, leak and hang")
    parser.add_argument("--keep", type=Path, help="keep each job's output here, and reuse what is there")
    parser.add_argument(
        "--long", type=float, metavar="MINUTES", help="instead, run one healthy job this long"
    )
    options = parser.parse_args()
    if why := why_no_hosts():
        print(f"Leaving out the jobs on shaped links: {why}")
    with tempfile.TemporaryDirectory() as folder:
        results = (options.keep or Path(folder)).absolute()
        if options.long:
            sys.exit(0 if long_run(options.long, results) else 1)
        scores = []
        for library in options.only:
            with Forks(library, folder) as forks:
                for size in options.ranks:
                    scores += scores_of(Trial(library, size), results, forks, options.faults)
        sys.exit(0 if summarise(scores) else 1)


if __name__ == "__main__":
    main()
