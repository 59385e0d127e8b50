"""Compiles the models with `torch.compile`."""

from collections.abc import Iterator
from typing import Any

from ...analyse.run import Run
from ...autostart import applied
from ...diagnose.rule import for_trainer
from ...records import wording
from ...records.phases import BACKWARD, FORWARD
from ...records.tuning import Value
from ..change import Change, Proposal, Seen


class Compile(Change):
    name, leaves_alone, changes_numbers, starts_slowly = "compile", False, True, True
    note = "The speed-up leaves out the time that compiling takes at each start."

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        if seen.run.counters().compilations or "compiling" in seen.report.wall_time_s:
            return
        if finding := seen.finding("host-bound"):
            yield Proposal.against(finding, compile=True)
        else:
            share = seen.run.share(FORWARD, BACKWARD)
            why = f"forward and backward take {wording.percent(share)} of the run, and are not compiled"
            yield Proposal({self.name: True}, share / 4 * seen.is_on_gpu, why)

    def apply(self, value: Value) -> None:
        import torch

        from ..job.models import around_model_calls

        def call(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_new = model._compiled_call_impl is None and torch.is_grad_enabled()
            if is_new and any(weight.requires_grad for weight in model.parameters()):
                model.compile()
                applied.took_effect(self.name)
            return original(model, *args, **kwargs)

        around_model_calls(call)

    def line(self, run: Run, value: Value) -> str:
        return for_trainer(run, "model.compile()", transformers="TrainingArguments(torch_compile=True)")
