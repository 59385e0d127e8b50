"""How many processes prepare each rank's batches."""

import math
from collections.abc import Iterator

from ...analyse.run import Run
from ...diagnose.chance import blocked_ms
from ...diagnose.loaders import (
    cores_per_rank,
    enough_workers,
    is_quickly_prepared,
    workers_busy,
    workers_setting,
)
from ...records.phases import DATA
from ...records.tuning import Value
from ..change import LOADER, Change, Proposal, Seen

MAX_WORKERS = 32
# Workers that mostly wait can share a core, up to so many.
MAX_WORKERS_A_CORE = 8


class NumWorkers(Change):
    name, kind, limits, place, moves_draws = "num_workers", int, (0, 1024), LOADER, True

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        run, workers = seen.run, seen.run.facts().loader.workers
        if workers is None:
            return
        crowded = seen.finding("cpu-oversubscribed")
        if crowded and workers > (cores := math.ceil(min(cores_per_rank(run), MAX_WORKERS))):
            yield Proposal.against(crowded, num_workers=cores)
        if not (finding := seen.finding("input-bound", "uneven-load", phase="data")):
            return
        if finding.evidence.get("cause") == "hand-over":
            if is_quickly_prepared(run):
                yield Proposal.against(finding, num_workers=0)
            return
        busy, cores_left = _busy(run), cores_per_rank(run)
        # One more than the mean needs is for the batches that take longer than the mean.
        enough = enough_workers(workers, max(finding.cost or 0, run.share(DATA))) + 1
        possible = max(cores_left / max(busy, 1 / MAX_WORKERS_A_CORE), 1)
        if (wanted := round(min(enough, possible, MAX_WORKERS))) <= workers:
            return
        # A single worker cannot repeat a stream's samples.
        single = Proposal.against(finding, num_workers=1) if not workers and wanted > 1 else None
        proposal = Proposal.against(finding, single, num_workers=wanted)
        if run.epoch_steps and not run.facts().loader.persistent_workers:
            proposal = Proposal.against(finding, proposal, num_workers=wanted, persistent_workers=True)
        yield proposal

    def apply(self, value: Value) -> None:
        from ..job import loaders

        loaders.set_option(self.name, value)

    def line(self, run: Run, value: Value) -> str:
        return workers_setting(run, int(value))


def _busy(run: Run) -> float:
    """The share of loading that needs a core. Where it is not known, all of it is taken to."""
    if run.facts().loader.workers:
        return min(busy, 1) if (busy := workers_busy(run)) is not None else 1
    blocked = blocked_ms(run)
    return (
        1 if blocked is None else max(1 - float(blocked.mean() / max(run.phases_ms[:, DATA].mean(), 1e-9)), 0)
    )
