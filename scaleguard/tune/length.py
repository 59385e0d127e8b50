"""Chooses how many steps each run measures, and makes the first run."""

import math

from .measured import Measured, Runner, TooSlow

FIRST_STEPS, FEWEST_STEPS, ENOUGH_STEPS, MOST_STEPS = 50, 8, 20, 4000
# A run trains for this long if the budget allows, or for this share of what starting it takes.
TRAINING_S, SHARE_OF_START = 2.0, 0.5
SHORTEST_TRAINING_S = 0.75
# The budget is to last for so many runs. The first may take the training time of several.
RUNS, FIRST_RUNS = 40, 4
# An epoch is measured whole if it is at most this many times as long as a run would be.
EPOCH_STRETCH = 2


def first_run(runner: Runner, steps: int | None) -> Measured:
    affordable_s = runner.seconds_left() / RUNS
    try:
        return runner.first_run(steps or FIRST_STEPS, math.inf if steps else FIRST_RUNS * affordable_s)
    except TooSlow as slow:
        return runner.first_run(max(int(affordable_s / slow.step_s), FEWEST_STEPS), math.inf)


def steps_for(first: Measured, budget_s: float) -> int:
    step_s, affordable_s = float(first.steps.ms.mean()) / 1000, budget_s / RUNS
    start_s = first.seconds - step_s * len(first.steps.ms)
    wanted_s = max(TRAINING_S, SHARE_OF_START * start_s, ENOUGH_STEPS * step_s)
    steps = min(max(round(min(wanted_s, max(affordable_s, TRAINING_S)) / step_s), FEWEST_STEPS), MOST_STEPS)
    return _in_whole_epochs(steps, first)


def longer_for(faster: Measured, first: Measured, steps: int, budget_s: float) -> int:
    """The steps for a job that has become much faster, capped so that the unchanged job fits the budget."""
    wanted = 1000 * SHORTEST_TRAINING_S / float(faster.steps.ms.mean())
    affordable = 1000 * budget_s / RUNS / float(first.steps.ms.mean())
    return max(steps, _in_whole_epochs(round(min(wanted, affordable, MOST_STEPS)), first))


def _in_whole_epochs(steps: int, first: Measured) -> int:
    if (epoch := first.seen.epoch_steps) and epoch <= EPOCH_STRETCH * steps:
        steps = max(round(steps / epoch), 1) * epoch
    return steps + 1  # The last step is not measured.
