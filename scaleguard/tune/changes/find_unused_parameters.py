"""DDP's search for parameters that a step has not used."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...diagnose.settings import (
    ddp_option,
)
from ...records.tuning import Value
from ..change import DDP, Change, Proposal, Seen


class FindUnusedParameters(Change):
    # Without the search, DDP rebuilds its buckets after the first step.
    name, place, reorders_sums = "find_unused_parameters", DDP, True
    note = "DDP raises an error if the model skips a parameter later in training."

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        if finding := seen.finding("unused-parameter-search"):
            yield Proposal.against(finding, find_unused_parameters=False)

    def apply(self, value: Value) -> None:
        from ..job import ddp

        ddp.set_option(self.name, value)

    def line(self, run: Run, value: Value) -> str:
        return ddp_option(run, self.name, value)
