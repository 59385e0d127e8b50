"""Lets a GPU multiply 32-bit matrices with a shorter mantissa."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...analyse.run import Run
from ...autostart import applied
from ...records import wording
from ...records.phases import BACKWARD, FORWARD
from ...records.splitting import FP32
from ...records.tuning import Value
from ..change import Change, Proposal, Seen

if TYPE_CHECKING:
    from ...measure.loop import Setting


class Tf32(Change):
    name, leaves_alone, changes_numbers = "tf32", False, True

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        flops, share = seen.run.counters().flops, seen.run.share(FORWARD, BACKWARD)
        if seen.is_on_gpu and flops and flops.precision == FP32:
            why = f"forward and backward take {wording.percent(share)} of the run, in full 32 bits"
            yield Proposal({self.name: True}, share / 2, why)

    def run_begins(self, value: Value, setting: "Setting") -> None:
        import torch

        if torch.cuda.is_initialized():
            torch.set_float32_matmul_precision("high")
            applied.took_effect(self.name)

    def line(self, run: Run, value: Value) -> str:
        return 'torch.set_float32_matmul_precision("high")'
