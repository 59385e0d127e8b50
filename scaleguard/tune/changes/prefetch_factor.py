"""How many batches each worker prepares ahead."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...diagnose.settings import (
    loader_option,
)
from ...records.tuning import Value
from ..change import LOADER, Change, Proposal, Seen
from ..pairs import MAX_LEFT_OUT

GROWTH = 4
# Workers that have the next batches ready after this share of the fetches keep up, but for their stalls.
OFTEN_AHEAD = 0.3


class PrefetchFactor(Change):
    name, kind, limits, place = "prefetch_factor", int, (1, 1024), LOADER
    note = "Each batch that is prepared ahead takes shared memory."

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        finding = seen.finding("input-bound", "uneven-load", phase="data")
        if not finding or finding.evidence.get("cause") == "hand-over":
            return
        wanted, workers = GROWTH * seen.first.prefetch_factor, seen.run.facts().loader.workers or 0
        # A run that is not much longer than the prefetch queue would measure how far warm-up filled it.
        is_measurable = 0 < wanted * workers <= MAX_LEFT_OUT * seen.run.steps
        if is_measurable and (seen.run.counters().workers_ahead or 0) >= OFTEN_AHEAD:
            yield Proposal.against(finding, prefetch_factor=wanted)

    def apply(self, value: Value) -> None:
        from ..job import loaders

        loaders.set_option(self.name, value)

    def line(self, run: Run, value: Value) -> str:
        return loader_option(run, self.name, value)
