"""Has DDP send gradients in 16 bits."""

from collections.abc import Iterator
from typing import Any

from ...analyse.run import Run
from ...autostart import applied
from ...diagnose.rule import for_trainer
from ...diagnose.settings import (
    ddp_option,
)
from ...records import wording
from ...records.phases import COMM
from ...records.tuning import Value
from ..change import DDP, Change, Proposal, Seen


class CompressedGradients(Change):
    name, leaves_alone, place, changes_numbers = "compressed_gradients", False, DDP, True

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        if seen.uses_ddp and not (seen.run.sends_16_bit or seen.run.facts().model.has_comm_hook):
            share = seen.run.share(COMM)
            yield Proposal({self.name: True}, share / 2, f"comm takes {wording.percent(share)} of the run")

    def apply(self, value: Value) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        from ..job import ddp

        def compress(model: Any) -> None:
            if not model._get_ddp_logging_data().get("comm_hook"):
                model.register_comm_hook(model.process_group, fp16_compress_hook)
                applied.took_effect(self.name)

        ddp.before_first_forward(self.name, compress)

    def line(self, run: Run, value: Value) -> str:
        return for_trainer(
            run,
            "model.register_comm_hook(None, fp16_compress_hook) on the DistributedDataParallel",
            lightning="Trainer(strategy=DDPStrategy(ddp_comm_hook=fp16_compress_hook))",
            accelerate=ddp_option(run, "comm_hook", "DDPCommunicationHookType.FP16"),
        )
