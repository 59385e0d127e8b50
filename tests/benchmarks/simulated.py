"""`make simulated`: false warnings, found losses and the intervals' coverage, on simulated records."""

import argparse
import multiprocessing
import statistics
import sys

import numpy as np

from tests.support.noisy_jobs import noisy_job, with_a_steady_fault
from tests.support.updates import looks

MAX_WARNED, MIN_FOUND, MIN_COVERED = 0.01, 0.99, 0.9
STEADY_COST = 0.12


def sound(seed):
    """The warnings at any look at a sound job, and whether it is called healthy in the end."""
    reports = list(looks(noisy_job(seed)))
    warned = [(one.steps, f.headline) for one in reports for f in one.findings if f.severity != "info"]
    return warned[:1], reports[-1].healthy


def faulty(seed, cost, steps):
    """The planted fault's finding, its true cost, and the warnings that are about something else."""
    planted = with_a_steady_fault(seed, cost, steps)
    findings = planted.job.report(steps_per_packet=100).findings
    found = next((f for f in findings if (f.rule, f.ranks) == (planted.rule, planted.ranks)), None)
    others = [f.headline for f in findings if f is not found and f.severity != "info"]
    return found, planted.cost, others, f"{planted.name}, {planted.job.world_size} ranks, {steps} steps"


def one_seed(seed):
    random = np.random.default_rng([seed, 5])
    other = faulty(seed + 10**6, random.uniform(0.08, 0.6), int(random.choice([30, 100, 300])))
    return seed, sound(seed), faulty(seed, STEADY_COST, 1000), other


def share(label, flags):
    print(f"{label}: {sum(flags)} of {len(flags)}")
    return sum(flags) / len(flags)


def summarise_prices(label, outcomes):
    priced = [(found, cost) for found, cost, *_ in outcomes if found and found.cost is not None]
    errors = [100 * abs(found.cost - cost) for found, cost in priced]
    width = statistics.median(100 * (found.cost_high - found.cost_low) for found, _ in priced)
    print(f"\n{label}: {len(priced)} of {len(outcomes)} reported")
    print(f"Error in points: median {statistics.median(errors):.2f}, worst {max(errors):.1f}")
    print(f"Median width of the interval: {width:.1f} points")
    share("With a warning about something else", [bool(others) for _, _, others, _ in outcomes])
    return share("True cost in the interval", [one.cost_low <= cost <= one.cost_high for one, cost in priced])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1000)
    options = parser.parse_args()
    results = []
    with multiprocessing.Pool() as pool:
        seeds = range(options.first_seed, options.first_seed + options.seeds)
        for seed, (warned, healthy), steady, other in pool.imap(one_seed, seeds):
            results.append((warned, healthy, steady, other))
            for step, headline in warned:
                print(f"seed {seed}, sound, at step {step}: {headline}", flush=True)
            if not steady[0] or steady[0].severity == "info":
                print(f"seed {seed}, {steady[3]}: {steady[0] and steady[0].headline}", flush=True)
    warned, healthy, steady, other = zip(*results, strict=True)
    print()
    wolf = share("Sound jobs with a warning at any look", list(map(bool, warned)))
    share("Sound jobs that are called healthy in the end", [one is True for one in healthy])
    covered = summarise_prices(f"A steady loss of {STEADY_COST:.0%} in 1,000 steps", steady)
    found = share("Warned of", [bool(one) and one.severity != "info" for one, *_ in steady])
    covered = min(covered, summarise_prices("A steady loss of 8 to 60% in 30 to 300 steps", other))
    sys.exit(0 if wolf < MAX_WARNED and found >= MIN_FOUND and covered >= MIN_COVERED else 1)


if __name__ == "__main__":
    main()
