"""The first batch of each epoch is what costs."""

from collections.abc import Iterator

import numpy as np

from ...analyse.run import Run
from ...records import wording
from ...records.phases import DATA
from ..evidence import main_ranks
from ..rule import FLOOR_MS, Cause, Rule, Stage, costs, culprits, timed, where
from ..settings import loader_option

# Where workers cannot keep up anyway, every few batches is as slow as the first. So the first must be
# this many times slower than nearly all the others.
MIN_CONTRAST, NEARLY_ALL = 2.0, 0.9


class WorkerRestart(Rule):
    name = "worker-restart"
    stage = Stage.SPECIFIC
    detects = "The first batch of each epoch takes far longer to arrive than the others."
    matters = (
        "Workers are started anew and their queue is empty, and more ranks make epochs shorter and restarts "
        "more frequent."
    )
    fix = "Set `persistent_workers=True`, or make epochs longer."
    false_alarms = "A data set that does real work when an epoch starts, such as filling a shuffle buffer."

    def check(self, run: Run) -> Iterator[Cause]:
        if not timed(run):
            return
        rounds = run.rounds
        starts = rounds.first_fetch.any(axis=1)
        if not starts.any():
            return
        others = np.sort((rounds.phases[..., DATA] / rounds.steps[:, None])[~starts], axis=0)
        loader = run.facts().loader
        if len(others):
            usual, high = others.mean(axis=0), others[int(NEARLY_ALL * (len(others) - 1))]
        elif rounds.steps.min() > 1:  # each round spans a whole epoch
            usual = high = rounds.per_step(rounds.phases[..., DATA] - rounds.first_fetch)
        elif loader.workers and not loader.persistent_workers:  # epochs of one batch
            usual = high = np.zeros(run.world_size)
        else:
            return
        first_ms = rounds.first_fetch[starts].mean(axis=0)
        removed = np.maximum(rounds.first_fetch - usual, 0) * (first_ms >= MIN_CONTRAST * high)
        cost = rounds.price(removed)
        if cost * rounds.step_ms < FLOOR_MS:
            return
        ranks = main_ranks(rounds.per_step(removed))
        restarts = bool(loader.workers) and not loader.persistent_workers
        why = (
            f", because the loader starts its {wording.count(loader.workers or 0, 'worker')} anew"
            if restarts
            else ""
        )
        yield Cause(
            ranks=culprits(run, ranks),
            phase="data",
            cost=cost,
            sustained=cost if restarts else rounds.price(removed, spikes=1),
            message="The first batch of each epoch takes "
            f"{wording.milliseconds(float(first_ms[ranks].mean()))}{where(run, ranks)} and the others "
            f"{wording.milliseconds(float(usual[ranks].mean()))}{why}. {costs(run, cost)}",
            evidence={
                "first_batch_ms": first_ms[ranks].mean(),
                "other_batches_ms": usual[ranks].mean(),
                "workers": loader.workers,
                "persistent_workers": loader.persistent_workers,
            },
            fix=f"Set {loader_option(run, 'persistent_workers', True)}."
            if restarts
            else "Make epochs longer, or move the work that starts an epoch (opening files, shuffling) "
            "out of __iter__.",
            removed=rounds.in_phases(removed, [DATA]),
        )
