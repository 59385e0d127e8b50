"""Runs forward passes under autocast with bfloat16, which needs no loss scaling."""

from collections.abc import Iterator
from typing import Any

from ...analyse.run import Run
from ...autostart import applied
from ...diagnose.rule import for_trainer
from ...records import wording
from ...records.phases import BACKWARD, FORWARD
from ...records.splitting import HALF
from ...records.tuning import Value
from ..change import Change, Proposal, Seen


class MixedPrecision(Change):
    name, leaves_alone, changes_numbers = "mixed_precision", False, True

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        flops, share = seen.run.counters().flops, seen.run.share(FORWARD, BACKWARD)
        if not flops or flops.precision != HALF:
            why = f"forward and backward take {wording.percent(share)} of the run, and do not use 16 bits"
            # Most CPUs are slower with it.
            yield Proposal({self.name: True}, share / 2 * seen.is_on_gpu, why)

    def apply(self, value: Value) -> None:
        import torch
        from torch.utils._pytree import tree_map_only

        from ..job.models import around_model_calls

        def widened(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

        def call(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
            weight = next(model.parameters(), None)
            if weight is None or weight.dtype != torch.float32 or not weight.requires_grad:
                return original(model, *args, **kwargs)
            applied.took_effect(self.name)
            with torch.autocast(weight.device.type, torch.bfloat16):
                result = original(model, *args, **kwargs)
            return tree_map_only(torch.Tensor, widened, result)

        around_model_calls(call)

    def line(self, run: Run, value: Value) -> str:
        return for_trainer(
            run,
            f'with torch.autocast("{run.facts().device.kind}", torch.bfloat16) around forward',
            lightning='Trainer(precision="bf16-mixed")',
            transformers="TrainingArguments(bf16=True)",
            accelerate='Accelerator(mixed_precision="bf16")',
            fabric='Fabric(precision="bf16-mixed")',
        )
