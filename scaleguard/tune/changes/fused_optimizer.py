"""Has the optimizer update all weights in one kernel."""

from collections.abc import Iterator
from typing import Any

from ...analyse.run import Run
from ...autostart import applied
from ...diagnose.rule import for_trainer
from ...records import phases, wording
from ...records.tuning import Value
from ..change import OPTIMIZER, Change, Proposal, Seen
from ..notes import FUSED_OPTIMIZERS


class FusedOptimizer(Change):
    name, leaves_alone, place, changes_numbers = "fused_optimizer", False, OPTIMIZER, True

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        if seen.first.can_fuse:
            share = seen.run.share(phases.OPTIMIZER)
            yield Proposal(
                {self.name: True}, share, f"the optimizer takes {wording.percent(share)} of the run"
            )

    def apply(self, value: Value) -> None:
        import torch

        from ...measure.core.wrapping import Function, wrap

        def make(original: Function, /, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs | {"fused": True, "foreach": None})
            applied.took_effect(self.name)

        for name in FUSED_OPTIMIZERS:
            wrap(getattr(torch.optim, name), "__init__", make)

    def line(self, run: Run, value: Value) -> str:
        return for_trainer(
            run, "fused=True on the optimizer", transformers='TrainingArguments(optim="adamw_torch_fused")'
        )
