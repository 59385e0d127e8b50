"""Has the loader put batches into memory that a GPU copies from directly."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...diagnose.settings import (
    loader_option,
)
from ...records import wording
from ...records.phases import TO_DEVICE
from ...records.tuning import Value
from ..change import LOADER, Change, Proposal, Seen


class PinMemory(Change):
    name, place = "pin_memory", LOADER

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        # Without workers, the training thread itself would do the pinning.
        if seen.is_on_gpu and seen.run.facts().loader.workers and not seen.first.pins_memory:
            share = seen.run.share(TO_DEVICE)
            why = f"copying batches to the GPU takes {wording.percent(share)} of the run"
            yield Proposal({self.name: True}, share, why)

    def apply(self, value: Value) -> None:
        from ..job import loaders

        loaders.set_option(self.name, value)

    def line(self, run: Run, value: Value) -> str:
        return loader_option(run, self.name, value)
