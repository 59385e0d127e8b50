"""DDP's broadcast of rank 0's buffers before each forward pass."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...diagnose.settings import (
    ddp_option,
)
from ...records import wording
from ...records.tuning import Value
from ..change import DDP, Change, Proposal, Seen


class BroadcastBuffers(Change):
    name, place = "broadcast_buffers", DDP
    note = "Each rank then validates with its own BatchNorm statistics. Those of rank 0 stay as they were."

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        run = seen.run
        if seen.uses_ddp and seen.finding("extra-collectives", "communication-bound"):
            ms = sum(one.comm_ms for label, one in run.totals.sources.items() if "buffer" in run.name(label))
            share = ms / max(run.totals.job_steps * (run.step_ms or 0), 1e-9)
            yield Proposal(
                {self.name: False}, share, f"the broadcast takes {wording.percent(share)} of the run"
            )

    def apply(self, value: Value) -> None:
        from ..job import ddp

        ddp.set_option(self.name, value)

    def line(self, run: Run, value: Value) -> str:
        return ddp_option(run, self.name, value)
