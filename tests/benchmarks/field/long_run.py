"""One healthy job of two ranks for a long time: it must get no warning, and its memory must stay flat."""

import math
import statistics

from tests.benchmarks.field.scoring import warnings_of
from tests.benchmarks.field.trials import Trial, run

# The job waits this long in each step, as it would for a GPU, and has epochs of this many steps.
WAIT_S, EPOCH_STEPS = 0.3, 200
MAX_GROWTH_BYTES = 10e6


def long_run(minutes, results):
    epochs = math.ceil(60 * minutes / (WAIT_S * EPOCH_STEPS * 1.04))
    sizes = {"FIELD_EPOCH_STEPS": EPOCH_STEPS, "FIELD_BATCH": 2}
    trial = Trial(
        "chemprop",
        2,
        "paced",
        WAIT_S,
        fixed="input-bound",
        epochs=epochs,
        variables=sizes,
        timeout_s=120 * (minutes + 1),
    )
    outcome = run(trial, results)
    if not outcome.ranks:
        print(f"The job failed:\n{outcome.output[-3000:]}")
        return False
    steps = outcome.ranks[0]["steps"]
    lasted = (steps[-1][0] - steps[0][0]) / 60
    print(f"{len(steps):,} steps in {lasted:.1f} minutes: {outcome.report['verdict']}")
    print(f"Warnings: {', '.join(sorted(warnings_of(outcome))) or 'none'}")
    growth = []
    for rank, observed in enumerate(outcome.ranks):
        held, sixth = [step[3] for step in observed["steps"]], len(steps) // 6
        levels = [statistics.median(held[part * sixth : (part + 1) * sixth]) for part in range(6)]
        print(
            f"Rank {rank}, MB in each sixth of the run:", ", ".join(f"{level / 1e6:.1f}" for level in levels)
        )
        growth.append(levels[-1] - levels[1])
    return not warnings_of(outcome) and max(growth) < MAX_GROWTH_BYTES
