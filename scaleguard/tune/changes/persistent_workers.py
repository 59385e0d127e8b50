"""Keeps the loader's workers from one epoch to the next."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...diagnose.settings import (
    loader_option,
)
from ...records.tuning import Value
from ..change import LOADER, Change, Proposal, Seen


class PersistentWorkers(Change):
    name, place, moves_draws = "persistent_workers", LOADER, True
    note = (
        "Written into the script, it changes the random draws from the second epoch on, and the workers do "
        "not see what the script changes in the data set later."
    )

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        loader = seen.run.facts().loader
        finding = seen.finding("worker-restart") or seen.finding("input-bound")
        if finding and seen.run.epoch_steps and loader.workers and not loader.persistent_workers:
            yield Proposal.against(finding, persistent_workers=True)

    def apply(self, value: Value) -> None:
        from ..job import loaders

        loaders.set_option(self.name, value)

    def line(self, run: Run, value: Value) -> str:
        return loader_option(run, self.name, value)
