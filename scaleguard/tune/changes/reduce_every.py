"""Skips DDP's reduction on the passes that only accumulate gradients."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...diagnose.settings import (
    skipping_reductions,
)
from ...records.tuning import Value
from ..change import Change, Proposal, Seen


class ReduceEvery(Change):
    name, kind, limits, leaves_alone, reorders_sums = "reduce_every", int, (1, 2**20), 1, True

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        if (passes := seen.first.passes_an_update) > 1 and (finding := seen.finding("redundant-sync")):
            yield Proposal.against(finding, reduce_every=passes)

    def apply(self, value: Value) -> None:
        from ..job.accumulation import Accumulation

        Accumulation(self.name, int(value)).install()

    def line(self, run: Run, value: Value) -> str:
        return skipping_reductions(run)
