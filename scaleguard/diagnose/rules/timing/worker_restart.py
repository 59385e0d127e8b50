"""Reports a slow first batch in each epoch, as when the loader restarts its workers."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.phases import DATA
from ....records.steps import Array
from ...model.claims import Claim, Label, Loss
from ...rule import Rule, Stage, culprits, where
from ...settings import loader_option

# Where workers cannot keep up anyway, every few batches is as slow as the first. So the first must be
# this many times slower than nearly all the others.
MIN_CONTRAST, NEARLY_ALL = 2.0, 0.9


class WorkerRestart(Rule):
    name = "worker-restart"
    stage = Stage.COUNTED
    detects = "The first batch of each epoch takes far longer to arrive than the others."
    matters = (
        "Workers are started anew and their queue is empty, and more ranks make epochs shorter and restarts "
        "more frequent."
    )
    fix = "Set `persistent_workers=True`, or make epochs longer."
    false_alarms = "A data set that does real work when an epoch starts, such as filling a shuffle buffer."

    def check(self, run: Run) -> Iterator[Claim]:
        rounds, loader = run.rounds, run.facts().loader
        if not (starts := rounds.first_fetch.any(axis=1)).any():
            return
        restarts = bool(loader.workers) and not loader.persistent_workers
        others = (rounds.phases[..., DATA] / rounds.steps[:, None])[~starts]
        if len(others):
            usual, high = others.mean(axis=0), np.quantile(others, NEARLY_ALL, axis=0, method="lower")
        elif rounds.steps.min() > 1 or restarts:  # Each round spans a whole epoch, which may be one batch.
            usual = high = rounds.per_step(rounds.phases[..., DATA] - rounds.first_fetch)
        else:
            return
        first_ms = rounds.first_fetch[starts].mean(axis=0)
        ms = np.maximum(rounds.first_fetch - usual, 0) * (first_ms >= MIN_CONTRAST * high)
        yield Claim({DATA: ms}, partial(_label, first_ms, usual, restarts), recurs=True, is_certain=restarts)


def _label(first_ms: Array, usual_ms: Array, restarts: bool, loss: Loss) -> Label:
    run, ranks, loader = loss.run, loss.ranks, loss.run.facts().loader
    first, usual = float(first_ms[ranks].mean()), float(usual_ms[ranks].mean())
    why = f", because the loader starts its {wording.count(loader.workers or 0, 'worker')} anew" * restarts
    return Label(
        ranks=culprits(run, ranks),
        phase="data",
        message=f"The first batch of each epoch takes {wording.milliseconds(first)}{where(run, ranks)} and "
        f"the others {wording.milliseconds(usual)}{why}.",
        evidence={
            "first_batch_ms": first,
            "other_batches_ms": usual,
            "workers": loader.workers,
            "persistent_workers": loader.persistent_workers,
        },
        fix=f"Set {loader_option(run, 'persistent_workers', True)}."
        if restarts
        else "Make epochs longer, or move the work that starts an epoch (opening files, shuffling) out of "
        "__iter__.",
    )
