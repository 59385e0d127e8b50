"""Has all ranks collect their garbage on the same step."""

import gc
import itertools
import os
from collections.abc import Iterator

from ...analyse.run import Run
from ...autostart import applied
from ...records.tuning import Value
from ..change import Change, Proposal, Seen

UPDATES = 100
# Between updates, as in validation, the collector still runs by itself after so many new objects.
NEW_OBJECTS = 100_000


class GcEvery(Change):
    name, kind, limits, leaves_alone = "gc_every", int, (0, 10**9), 0
    note = "Objects that exist at the first update are no longer freed if they later end up in a cycle."

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        if finding := seen.finding("gc-pauses"):
            yield Proposal.against(finding, gc_every=UPDATES)

    def apply(self, value: Value) -> None:
        from torch.compiler import is_dynamo_compiling
        from torch.optim.optimizer import register_optimizer_step_post_hook

        updates, usual = itertools.count(), gc.get_threshold()

        def collect(*_: object) -> None:
            if is_dynamo_compiling():
                return
            gc.collect(1 if (update := next(updates)) % value else 2)
            if not update:
                gc.freeze()
                gc.set_threshold(NEW_OBJECTS)
                # A loader worker makes no updates.
                os.register_at_fork(after_in_child=lambda: gc.set_threshold(*usual))
                applied.took_effect(self.name)

        register_optimizer_step_post_hook(collect)

    def line(self, run: Run, value: Value) -> str:
        return (
            f"gc.collect(); gc.freeze(); gc.set_threshold({NEW_OBJECTS:_}) after set-up, and "
            f"gc.collect(1 if step % {value} else 2) after each update"
        )
